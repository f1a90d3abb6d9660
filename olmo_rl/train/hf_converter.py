"""OLMo-core's `HFConverterCallback` on our own export. Its converter knows only OLMo's layout, from a stock config."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.utils import get_rank
from olmo_core.io import is_url
from olmo_core.train.callbacks import HFConverterCallback

from olmo_rl.errors import RunError, UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.learner.export import export_model
from olmo_rl.learner.weights import whole
from olmo_rl.nn.checkpoint_folder import tokenizer_folder
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.nn.tokenizer import read_tokenizer
from olmo_rl.store.folder import RunFolder
from olmo_rl.types import Datum

log = logging.getLogger(__name__)

_FLOAT32_GAP, _ROUNDED_GAP = 1e-3, 0.25
"""The largest mean difference in log-probs that `validate` lets pass, without and with 16-bit rounding."""


def adapt_converter(callback: HFConverterCallback, learner: Learner, is_finished: Callable[[], bool]) -> None:
    """Refuses a setting that cannot be honoured, and replaces the callback's one step."""
    if "lm_head.score.weight" in learner.policy.parameters:
        raise UsageError("HFConverterCallback writes language models. For a reward model, use ExportCallback.")
    if callback.output_folder is not None and is_url(callback.output_folder):
        raise UsageError(f"HFConverterCallback.output_folder must be a path, not {callback.output_folder}.")
    if callback.tokenizer_id is not None:
        name = "@".join(filter(None, [callback.tokenizer_id, callback.tokenizer_revision]))
        own = load_tokenizer(learner.model_config.source)
        if read_tokenizer(tokenizer_folder(name)).get_vocab() != own.get_vocab():
            raise UsageError(
                f"HFConverterCallback.tokenizer_id is {name}, but the model trains with another. Unset it."
            )

    def post_train() -> None:
        if is_finished():  # A pre-empted job has only the time for its checkpoint.
            _convert(callback, learner)

    patched: Any = callback
    patched.post_train = post_train


def _convert(callback: HFConverterCallback, learner: Learner) -> None:
    checkpoint = RunFolder(callback.trainer.save_folder).checkpoint(callback.step)
    out = Path(callback.output_folder or f"{checkpoint}-hf").expanduser()
    dtype = torch.float32 if callback.dtype is None else callback.dtype.as_pt()
    parameters = learner.policy.parameters
    export_model(
        learner.model_config,
        parameters,
        lambda name: whole(parameters[name]),
        out,
        merge=True,
        trained_in=learner.policy.dtype,
        prompting=learner.prompting,
        stored_in=dtype,
        context=callback.max_sequence_length,
    )
    if callback.validate:
        is_rounded = {dtype, learner.policy.dtype} != {torch.float32}
        _validate(out, learner, callback.device or "cpu", _ROUNDED_GAP if is_rounded else _FLOAT32_GAP)


def _validate(out: Path, learner: Learner, device: str, limit: float) -> None:
    from transformers import AutoModelForCausalLM

    tokens = torch.randint(learner.policy.hf_config.vocab_size, (65,), generator=torch.Generator().manual_seed(0))
    [expected] = learner.forward([Datum(tokens[:-1].tolist(), {"target_tokens": tokens[1:].tolist()})])
    if get_rank() != 0:
        return
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32).to(device)  # type: ignore[arg-type]
    with torch.no_grad():
        logprobs = model(tokens[None, :-1].to(device)).logits[0].log_softmax(-1).cpu()
    gap = float((logprobs.gather(1, tokens[1:, None])[:, 0] - expected).abs().mean())
    log.info(f"transformers' log-probs for {out} differ from the learner's by {gap:.2g} on average.")
    if not gap <= limit:
        raise RunError(f"{out} fails validation: its log-probs differ from the learner's by {gap:.2g} on average.")

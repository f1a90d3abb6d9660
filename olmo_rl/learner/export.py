"""From a checkpoint or a live learner to a Hugging Face model or a PEFT adapter, a tensor at a time."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.utils import barrier, get_rank

from olmo_rl.errors import UsageError
from olmo_rl.learner.origin import check_base, origin_of
from olmo_rl.learner.weights import MergedWeights
from olmo_rl.nn.architecture import hf_name
from olmo_rl.nn.chat_files import ChatFiles, chat_files, save_chat_files
from olmo_rl.nn.checkpoint_weights import StoredTensors
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.export import save_hf_folder, whole_folder
from olmo_rl.nn.folder import POINTER_FILE
from olmo_rl.nn.hub import load_hf_config, load_tokenizer, model_folder
from olmo_rl.nn.peft_folder import base_settings, write_adapter
from olmo_rl.nn.transformer import build_transformer
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.store.integrity import require_whole
from olmo_rl.store.prompting import read_prompting

log = logging.getLogger(__name__)

TEMPLATE_FILE = "chat_template.jinja"
"""In a reward model's checkpoint: how its pairs were rendered, and so how its users must render."""
_SCORE = "lm_head.score.weight"


def export_checkpoint(
    model: ModelConfig,
    checkpoint: Path,
    out: Path,
    *,
    merge: bool = False,
    trained_in: torch.dtype = torch.float32,
    prompting: Mapping[str, Any] | None = None,
) -> None:
    """Writes the model in a `step{N}` or `save_state` folder. Under LoRA it writes the adapter, unless `merge`."""
    checkpoint, out = Path(checkpoint), Path(out)
    require_whole(checkpoint)
    saved = saved_shapes(checkpoint)
    hf_config = load_hf_config(model.source)
    skeleton = dict(build_transformer(hf_config, model.lora, scalar_head=_SCORE in saved).named_parameters())
    if saved != {name: tuple(parameter.shape) for name, parameter in skeleton.items() if parameter.requires_grad}:
        raise UsageError(f"{checkpoint} was not saved from the model '{model.source}' with these LoRA settings.")
    check_base(checkpoint, origin_of(model))
    stored = StoredTensors(checkpoint / "model_and_optim")
    base = functools.cache(lambda: FolderWeights(model_folder(model.source)))

    def read(name: str) -> torch.Tensor:
        if name not in saved:
            return base().read(hf_name(name, hf_config)).float()
        return stored.read(name)

    template = None
    if (checkpoint / TEMPLATE_FILE).is_file():
        template = (checkpoint / TEMPLATE_FILE).read_bytes().decode()
    prompting = prompting or read_prompting(checkpoint)
    export_model(
        model, skeleton, read, out, merge=merge, trained_in=trained_in, chat_template=template, prompting=prompting
    )


def export_model(
    model: ModelConfig,
    parameters: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    out: Path,
    *,
    merge: bool,
    trained_in: torch.dtype,
    chat_template: str | None = None,
    prompting: Mapping[str, Any] | None = None,
    stored_in: torch.dtype = torch.float32,
    context: int | None = None,
) -> None:
    """`parameters` give names and shapes, and `read` gives whole values. Every rank calls it, and rank 0 writes.

    `prompting` is a dataset's. A `chat_template` takes its place, and is written letter for letter. A whole
    model's tensors are `stored_in` that type, and its config names `context` positions if that is given.
    """
    start = model_folder(model.source, weights=False)
    if out.is_file() or out.resolve() in (start.resolve(), Path(model.name).expanduser().resolve()):
        raise UsageError(f"Cannot export to {out}: it is a file, or the model that training started from.")
    if _SCORE in parameters:
        hf_config, chat = classifier_config(model), ChatFiles(chat_template)
    else:
        # Left in its config, the request for routes would reach the engines of every later use of the export.
        hf_config = model.replace(routing_replay=False).engine_config()
        chat = chat_files(start, prompting, chat_template)

    def as_trained(name: str) -> torch.Tensor:
        # Master weights also hold updates too small for bfloat16. No forward pass has seen those, and they do harm.
        return read(name).to(trained_in).float() if model.lora is None and name != _SCORE else read(name)

    if model.lora is None or merge:
        weights = MergedWeights(parameters, as_trained, hf_config, model.lora)
        hf_config.max_position_embeddings = context or hf_config.max_position_embeddings
        save_hf_folder(weights, hf_config, model.source, out, chat, stored_in)
        return
    trained = {hf_name(name, hf_config): read(name).cpu() for name, value in parameters.items() if value.requires_grad}
    if get_rank() == 0:
        if (start / POINTER_FILE).is_file():
            log.warning(f"PEFT cannot load the base of this adapter, {model.name}. Export that too, or use --merge.")
        with whole_folder(out) as draft:
            write_adapter(draft, trained, model.lora, base_settings(model))
            save_chat_files(start, draft, chat)
    barrier()


def check_saved_shapes(folder: Path, parameters: Mapping[str, torch.Tensor]) -> None:
    if saved_shapes(folder) != {name: tuple(parameter.shape) for name, parameter in parameters.items()}:
        raise UsageError(f"{folder} was saved from another model, or with other LoRA settings.")


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The trained parameters in a checkpoint."""
    if not (folder / "model_and_optim" / ".metadata").is_file():
        raise UsageError(f"{folder} is not a whole checkpoint: it has no model_and_optim/.metadata.")
    return StoredTensors(folder / "model_and_optim").shapes


def classifier_config(model: ModelConfig) -> Any:
    """The config under which `AutoModelForSequenceClassification` reads a scalar head as it was trained."""
    hf_config = load_hf_config(model.source)
    hf_config.num_labels = 1
    hf_config.architectures = [type(hf_config).__name__.removesuffix("Config") + "ForSequenceClassification"]
    # It scores the last token that is not padding, so the padding that it knows must be the tokenizer's.
    tokenizer = load_tokenizer(model.source)
    hf_config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return hf_config

"""What `stable_reinforce` needs of the sampler: its likeliest tokens at each draw, kept until they are trained on."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save
from tinker.proto import tinker_public_pb2 as pb

from olmo_rl.engines.top_tokens import CompletionWithTop
from olmo_rl.errors import UsageError
from olmo_rl.serve.scratch import Scratch
from olmo_rl.serve.worker import Arrays, PlainDatum
from olmo_rl.store.files import explaining_write_errors
from olmo_rl.types import Completion

TOP_COUNT = 20
_FILE = "draws.safetensors"


def sequence_ids(request_id: str, samples: int) -> list[str]:
    return [f"{request_id}#{sample}" for sample in range(samples)]


def record(scratch: Scratch, request_id: str, completions: Sequence[Completion]) -> None:
    arrays = {}
    for sample, completion in enumerate(completions):
        assert isinstance(completion, CompletionWithTop) and completion.top is not None
        # At each position: the token that was drawn, and then the likeliest.
        tokens = np.column_stack([completion.tokens, completion.top.tokens[:, :TOP_COUNT]])
        logprobs = np.column_stack([completion.logprobs, completion.top.logprobs[:, :TOP_COUNT]])
        arrays[f"{sample}.tokens"], arrays[f"{sample}.logprobs"] = tokens.astype("i4"), logprobs.astype("f4")
    folder = scratch.path(request_id)
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _FILE).write_bytes(save(arrays))
    scratch.add(request_id)


async def with_recorded_targets(
    scratch: Scratch, data: Sequence[PlainDatum], messages: Sequence[pb.Datum]
) -> list[PlainDatum]:
    """The data as `score_centering` takes them, by the spans that name each position's sampled sequence."""
    with contextlib.ExitStack() as held:
        folders = {}
        for message in messages:
            for span in message.loss_fn_input_spans:
                request_id = span.sampled_tokens.sequence_id.rpartition("#")[0]
                if request_id in scratch and request_id not in folders:
                    folders[request_id] = held.enter_context(scratch.holding(request_id))
        return await asyncio.to_thread(_widen_all, data, messages, folders)


def _widen_all(
    data: Sequence[PlainDatum], messages: Sequence[pb.Datum], folders: Mapping[str, Path]
) -> list[PlainDatum]:
    draws: dict[str, np.ndarray] = {}
    for request_id, folder in folders.items():
        if (folder / _FILE).is_file():
            draws |= {f"{request_id}#{name}": array for name, array in load_file(folder / _FILE).items()}
    widened = []
    for index, ((tokens, inputs), message) in enumerate(zip(data, messages, strict=True)):
        try:
            widened.append((tokens, _widen(inputs, message.loss_fn_input_spans, draws)))
        except UsageError as error:
            raise UsageError(f"Datum {index}: {error} Or use loss_fn='importance_sampling'.") from None
    return widened


def _widen(inputs: Arrays, spans: Sequence[pb.ProvenanceSpan], draws: Arrays) -> Arrays:
    targets, advantages = inputs["target_tokens"], inputs["advantages"]
    lengths = [span.prompt_tokens.length + span.sampled_tokens.length for span in spans]  # One of the two is unset.
    if advantages.shape != targets.shape or sum(lengths) != len(targets) or min(lengths, default=0) < 0:
        raise UsageError("stable_reinforce needs one advantage and one span for each target: see with_provenance.")
    wide_targets = np.repeat(targets[:, None], 1 + TOP_COUNT, axis=1)
    sampler_logprobs = np.full(wide_targets.shape, -np.inf, np.float32)
    for span, end, length in zip(spans, np.cumsum(lengths), lengths, strict=True):
        positions = slice(end - length, end)
        if not span.HasField("sampled_tokens"):
            if advantages[positions].any():
                raise UsageError("stable_reinforce takes no advantage on a prompt's token. Set those to 0.")
            continue
        sequence, offset = span.sampled_tokens.sequence_id, span.sampled_tokens.offset
        if f"{sequence}.tokens" not in draws:
            raise UsageError(
                f"nothing is recorded of the sequence '{sequence}'. Make its sampler with record_stability_info=True, "
                "keep that sampler's session open, and if the sequence is old, raise limits.scratch_gib."
            )
        drawn = draws[f"{sequence}.tokens"][offset : offset + length]
        if not np.array_equal(drawn[:, 0], targets[positions]):
            raise UsageError(f"its targets are not the tokens that '{sequence}' sampled. Check the span's offset.")
        wide_targets[positions] = drawn
        sampler_logprobs[positions] = draws[f"{sequence}.logprobs"][offset : offset + length]
    wide_advantages = np.repeat(advantages[:, None], 1 + TOP_COUNT, axis=1)
    return {"target_tokens": wide_targets, "logprobs": sampler_logprobs, "advantages": wide_advantages}

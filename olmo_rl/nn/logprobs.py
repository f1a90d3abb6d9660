"""Log-probs at chosen rows and tokens, a chunk of rows at a time, so that the logits never exist whole."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from olmo_core.utils import mark_dynamic
from torch import Tensor

from olmo_rl.nn.precision import float32_product

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
"""How many logits are computed at once."""
KEPT_LOGITS = {"cpu": 2**26, "cuda": 2**28}
"""How many are kept for the backward pass. It computes the others again, so the vocabulary's memory is bounded."""


@dataclass(frozen=True)
class HeadSettings:
    on_gpu: bool = False
    float32: bool = False
    """The product of hidden states and weights is not rounded to the compute precision."""
    compiled: bool = False
    """The passes over a chunk's logits are fused into a few kernels."""


class _Chunk(NamedTuple):
    rows: slice
    entries: Tensor
    """Which targets these rows predict."""
    entry_rows: Tensor
    """The row of each, counted from the chunk's first."""
    keep: bool


def chunked_logprobs(
    factors: Sequence[Tensor], rows: np.ndarray, targets: Tensor, temperature: float, settings: HeadSettings
) -> tuple[Tensor, Tensor]:
    """`log_softmax(logits / temperature)[rows, targets]`, and the entropy of those rows.

    `factors` alternates inputs and weights, and the logits are the sum of their products: an adapter is a second pair.
    `rows` is on the host, so that dividing the work never waits for the device.
    """
    count, vocabulary = len(factors[0]), len(factors[1])
    device_type = "cuda" if settings.on_gpu else "cpu"
    size = max(1, CHUNK_LOGITS[device_type] // vocabulary)
    kept_rows = KEPT_LOGITS[device_type] // vocabulary if torch.is_grad_enabled() else 0
    order = np.argsort(rows, kind="stable")
    sorted_rows = rows[order]
    entries, entry_rows = torch.from_numpy(np.stack([order, sorted_rows % size])).to(targets.device)
    chunks = []
    for start in range(0, count, size):
        first, last = sorted_rows.searchsorted([start, start + size]).tolist()
        # The last chunks are the ones to keep: the backward pass frees them before it computes any other.
        keep = count - start <= kept_rows
        chunks.append(_Chunk(slice(start, start + size), entries[first:last], entry_rows[first:last], keep))
    with torch.autocast(targets.device.type, enabled=False):
        return _ChunkedLogprobs.apply(chunks, targets, temperature, settings, *factors)


@torch.no_grad()
def likeliest_tokens(factors: Sequence[Tensor], count: int, settings: HeadSettings) -> Tensor:
    """The ids of each row's `count` largest logits, best first."""
    size = max(1, CHUNK_LOGITS["cuda" if settings.on_gpu else "cpu"] // len(factors[1]))
    chunks = []
    with torch.autocast(factors[0].device.type, enabled=False):
        for start in range(0, max(1, len(factors[0])), size):
            chunks.append(_logits(factors, slice(start, start + size), settings).topk(count).indices)
    return torch.cat(chunks)


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, chunks: list[_Chunk], targets: Tensor, temperature: float, settings: HeadSettings, *factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs = torch.empty(len(targets), dtype=torch.float32, device=targets.device)
        entropy = torch.empty_like(logprobs)
        ctx.chunks, ctx.temperature, ctx.settings = [], temperature, settings
        read = _compiled(_read_targets) if settings.compiled else _read_targets
        for chunk in chunks:
            where = (chunk.entry_rows, targets[chunk.entries])
            logprobs[chunk.entries], entropy[chunk.entries], probabilities = read(
                _logits(factors, chunk.rows, settings), *where, temperature, chunk.keep
            )
            ctx.chunks.append((chunk, where, probabilities))
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)  # Most losses use no entropy, and should not pay for its gradient.
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Any, d_entropy: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        factors, settings = ctx.saved_tensors, ctx.settings
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(d_entropy)
        grads = [
            torch.zeros_like(factor, dtype=torch.float32) if needed else None
            for factor, needed in zip(factors, ctx.needs_input_grad[4:], strict=True)
        ]
        differentiate = _compiled(_logit_gradient) if settings.compiled else _logit_gradient
        while ctx.chunks:
            chunk, (rows, targets), table = ctx.chunks.pop()
            if not chunk.keep:
                table = _logits(factors, chunk.rows, settings)
            slopes = d_logprobs[chunk.entries] / ctx.temperature
            entropy_slopes = None if d_entropy is None else d_entropy[chunk.entries] / ctx.temperature
            d_logits = differentiate(
                table, rows, targets, slopes, entropy_slopes, ctx.temperature, chunk.keep, factors[0].dtype
            )
            del table
            for inputs, weight, d_inputs, d_weight in zip(
                factors[::2], factors[1::2], grads[::2], grads[1::2], strict=True
            ):
                if d_inputs is not None:
                    d_inputs[chunk.rows] = d_logits @ weight
                if d_weight is not None and d_weight.dtype == d_logits.dtype:
                    d_weight.addmm_(d_logits.T, inputs[chunk.rows])
                elif d_weight is not None:
                    d_weight += d_logits.T @ inputs[chunk.rows]
            del d_logits
        return None, None, None, None, *grads


def _logits(factors: Sequence[Tensor], rows: slice, settings: HeadSettings) -> Tensor:
    if settings.float32:
        logits = float32_product(factors[0][rows], factors[1], on_gpu=settings.on_gpu)
    else:
        logits = factors[0][rows] @ factors[1].T
    for inputs, weight in zip(factors[2::2], factors[3::2], strict=True):
        logits.addmm_(inputs[rows].to(logits.dtype), weight.T.to(logits.dtype))
    return logits


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _read_targets(
    logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The targets' log-probs, their rows' entropy and, to `keep`, all of the chunk's probabilities."""
    table = _log_softmax(logits, temperature)
    del logits
    logprobs = table[rows, targets]
    probabilities = table.exp()
    entropy = -table.mul_(probabilities).sum(-1)[rows]
    return logprobs, entropy, probabilities if keep else None


def _logit_gradient(
    table: Tensor,
    rows: Tensor,
    targets: Tensor,
    slopes: Tensor,
    entropy_slopes: Tensor | None,
    temperature: float,
    kept: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`table` holds the probabilities if they were `kept`, and otherwise the logits."""
    probabilities = table if kept else _log_softmax(table, temperature).exp_()
    # The gradient of a log-prob by its row's logits is one-hot minus the probabilities.
    totals = _add_at(slopes.new_zeros(len(probabilities)), rows, slopes)
    if entropy_slopes is None:
        d_logits = probabilities.mul_(-totals[:, None])
    else:
        # The gradient of an entropy H by its row's logits is -p log p - p H.
        row_slopes = _add_at(torch.zeros_like(totals), rows, entropy_slopes)
        summands = torch.special.entr(probabilities)
        totals += row_slopes * summands.sum(-1)
        d_logits = probabilities.mul_(-totals[:, None]).addcmul_(summands, row_slopes[:, None])
    _add_at(d_logits.view(-1), rows * d_logits.shape[1] + targets, slopes)
    return d_logits.to(dtype)


def _add_at(vector: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Each device has one way to add at repeated indices whose order, and so whose rounding, is fixed."""
    if vector.is_cuda:
        return vector.index_put_((index,), values, accumulate=True)
    return vector.index_add_(0, index, values)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any number of rows and targets, with the vocabulary's size fixed."""
    compiled = torch.compile(function)

    def call(*args: Any) -> Any:
        # Detached, an index is no view, whose offset would be part of the graph.
        args = tuple(value.detach() if isinstance(value, Tensor) else value for value in args)
        for value in args:
            if isinstance(value, Tensor):
                mark_dynamic(value, 0, strict=False)
        return compiled(*args)

    return call

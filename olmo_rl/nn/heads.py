"""Output heads that compute only at a pack's targets. All work is in `forward`, where FSDP has the weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from olmo_core.nn.lm_head import LMHead
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from olmo_rl.nn.lora import LoraLinear
from olmo_rl.nn.precision import cast_once

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
"""How many logits are computed at once."""
KEPT_LOGITS = 2**26
"""How many are kept for the backward pass. It computes the others again, so the vocabulary's memory is bounded."""


class HeadOutput(NamedTuple):
    """One entry for each target."""

    values: Tensor
    """Log-probs, or a scalar head's scores."""
    entropy: Tensor


class LogprobHead(LMHead):
    """OLMo-core's head, which can also give the log-probs of targets without holding all logits."""

    def forward(  # type: ignore[override]
        self, x: Tensor, *, rows: Tensor | None = None, targets: Any = None, temperature: float = 1.0, **kwargs: Any
    ) -> Any:
        if rows is None:
            return super().forward(x, **kwargs)
        assert self.norm is not None
        hidden, weight = self.norm(x), self.w_out.weight
        if not isinstance(hidden, DTensor):
            return self._logprobs(hidden[0], weight, rows, targets, temperature)

        # Tensor-parallel ranks each take a share of the rows, and add up their results.
        assert isinstance(weight, DTensor)
        mesh = hidden.device_mesh
        mine = rows % mesh.size() == mesh.get_local_rank()
        hidden, weight = (tensor.full_tensor(grad_placements=[Partial()]) for tensor in (hidden, weight))
        parts = self._logprobs(hidden[0], weight, rows[mine], targets[mine], temperature)
        spread = (part.new_zeros(len(rows)).masked_scatter(mine, part) for part in parts)
        values, entropy = (DTensor.from_local(p, mesh, [Partial()], grad_placements=[Replicate()]) for p in spread)
        return HeadOutput(values.full_tensor().clone(), entropy.full_tensor().clone())

    @torch.compiler.disable
    def _logprobs(
        self, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> HeadOutput:
        distinct, rows = rows.unique(return_inverse=True)
        factors = [hidden.index_select(0, distinct), weight]
        if isinstance(self.w_out, LoraLinear) and self.w_out.enabled:
            factors += [self.w_out.project_down(factors[0]), self.w_out.lora_b]
        factors = [cast_once(factor) for factor in factors]
        kept_logits = KEPT_LOGITS if torch.is_grad_enabled() else 0
        with torch.autocast(hidden.device.type, enabled=False):
            return HeadOutput(*_ChunkedLogprobs.apply(rows, targets, temperature, kept_logits, *factors))


class ScoreHead(nn.Module):
    """One number at each target, as in transformers' sequence classifiers."""

    def __init__(self, norm: nn.Module, d_model: int):
        super().__init__()
        self.norm = norm
        self.score = nn.Linear(d_model, 1, bias=False, device="meta")

    def forward(self, x: Tensor, *, rows: Tensor, **unused: Any) -> HeadOutput:
        # A margin between two scores is small beside them: bfloat16 would round it away.
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(self.norm(x[0].index_select(0, rows)).float(), self.score.weight.float())
        return HeadOutput(scores.flatten().clone(), torch.zeros_like(rows, dtype=torch.float32))


class _ChunkedLogprobs(torch.autograd.Function):
    """`log_softmax(logits / temperature)[rows, targets]`, and the entropy of those rows.

    `factors` alternates inputs and weights, and the logits are the sum of their products: an adapter is a second pair.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, targets: Tensor, temperature: float, kept_logits: int, *factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (torch.empty(len(rows), dtype=torch.float32, device=rows.device) for _ in range(2))
        vocabulary = len(factors[1])
        size = max(1, CHUNK_LOGITS.get(rows.device.type, CHUNK_LOGITS["cpu"]) // vocabulary)
        ctx.chunks, ctx.temperature = [], temperature
        for start in range(0, len(factors[0]), size):
            chunk = slice(start, min(start + size, len(factors[0])))
            entries = ((rows >= chunk.start) & (rows < chunk.stop)).nonzero()[:, 0]
            where = (rows[entries] - start, targets[entries])
            table = _log_softmax(factors, chunk, temperature)
            logprobs[entries] = table[where]
            probabilities = table.exp()
            entropy[entries] = -table.mul_(probabilities).sum(-1)[where[0]]
            ctx.chunks.append(
                (chunk, entries, where, probabilities if chunk.stop * vocabulary <= kept_logits else None)
            )
            del table, probabilities
        ctx.save_for_backward(*factors)
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        factors = ctx.saved_tensors
        grads = [
            torch.zeros_like(factor, dtype=torch.float32) if needed else None
            for factor, needed in zip(factors, ctx.needs_input_grad[4:], strict=True)
        ]
        while ctx.chunks:
            chunk, entries, where, probabilities = ctx.chunks.pop()
            if probabilities is None:
                probabilities = _log_softmax(factors, chunk, ctx.temperature).exp_()
            # The gradient of a log-prob by its row's logits is one-hot minus the probabilities.
            weights = d_logprobs[entries] / ctx.temperature
            totals = _add_at(weights.new_zeros(len(probabilities)), where[0], weights)
            d_logits = probabilities.mul_(-totals[:, None])
            _add_at(d_logits.view(-1), where[0] * d_logits.shape[1] + where[1], weights)
            d_logits = d_logits.to(factors[0].dtype)
            for inputs, weight, d_inputs, d_weight in zip(
                factors[::2], factors[1::2], grads[::2], grads[1::2], strict=True
            ):
                if d_inputs is not None:
                    d_inputs[chunk] = d_logits @ weight
                if d_weight is not None and d_weight.dtype == d_logits.dtype:
                    d_weight.addmm_(d_logits.T, inputs[chunk])
                elif d_weight is not None:
                    d_weight += d_logits.T @ inputs[chunk]
            del probabilities, d_logits
        return None, None, None, None, *grads


def _log_softmax(factors: tuple[Tensor, ...], chunk: slice, temperature: float) -> Tensor:
    logits = factors[0][chunk] @ factors[1].T
    for inputs, weight in zip(factors[2::2], factors[3::2], strict=True):
        logits.addmm_(inputs[chunk], weight.T)
    logits = logits.float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def _add_at(vector: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Each device has one way to add at repeated indices whose order, and so whose rounding, is fixed."""
    return (
        vector.index_put_((index,), values, accumulate=True) if vector.is_cuda else vector.index_add_(0, index, values)
    )

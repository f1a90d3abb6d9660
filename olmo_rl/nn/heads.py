"""Output heads that compute only at a pack's targets. All work is in `forward`, where FSDP has the weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from olmo_core.nn.lm_head import LMHead, LMHeadConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from olmo_rl.nn.logprobs import HeadSettings, chunked_logprobs, likeliest_tokens
from olmo_rl.nn.lora import LoraLinear
from olmo_rl.nn.precision import cast_once


class HeadOutput(NamedTuple):
    """One entry for each target."""

    values: Tensor
    """Log-probs, or a scalar head's scores."""
    entropy: Tensor
    tokens: Tensor | None = None
    """With `top`: the id that each target stood for."""


def join_shares(share: HeadOutput, entries: Tensor, total: int, mesh: DeviceMesh) -> HeadOutput:
    """All `total` entries on every rank of the mesh, each of which computed its own `entries`.

    The ranks then compute the same loss, and each takes the gradient of its own entries alone.
    """
    joined = []
    for part in share if share.tokens is not None else share[:2]:
        assert part is not None
        spread = part.new_zeros(total).index_copy(0, entries, part)
        summed = DTensor.from_local(spread, mesh, [Partial()], grad_placements=[Replicate()])
        joined.append(summed.full_tensor().clone())
    return HeadOutput(*joined)


@dataclass
class LogprobHeadConfig(LMHeadConfig):
    def build(self, *, d_model: int, vocab_size: int, init_device: str = "cpu") -> "LogprobHead":
        return LogprobHead(
            d_model=d_model, vocab_size=vocab_size, layer_norm=self.layer_norm, bias=False, init_device=init_device
        )


class LogprobHead(LMHead):
    """OLMo-core's head, which can also give the log-probs of targets without holding all logits."""

    settings = HeadSettings()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        rows: np.ndarray | None = None,
        targets: Any = None,
        temperature: float = 1.0,
        top: int = 0,
        **kwargs: Any,
    ) -> Any:
        """With `top`, a target from -1 down to `-top` stands for its row's likeliest token, the next, and so on."""
        if rows is None:
            return super().forward(x, **kwargs)
        assert self.norm is not None
        hidden, weight = self.norm(x), self.w_out.weight
        if not isinstance(hidden, DTensor):
            return self._logprobs(hidden[0], weight, rows, targets, temperature, top)

        # Tensor-parallel ranks each take a share of the rows.
        assert isinstance(weight, DTensor)
        mesh = hidden.device_mesh
        mine = np.flatnonzero(rows % mesh.size() == mesh.get_local_rank())
        entries = torch.from_numpy(mine).to(targets.device)
        hidden, weight = (tensor.full_tensor(grad_placements=[Partial()]) for tensor in (hidden, weight))
        share = self._logprobs(hidden[0], weight, rows[mine], targets[entries], temperature, top)
        return join_shares(share, entries, len(rows), mesh)

    def _logprobs(
        self, hidden: Tensor, weight: Tensor, rows: np.ndarray, targets: Tensor, temperature: float, top: int
    ) -> HeadOutput:
        distinct, rows = np.unique(rows, return_inverse=True)
        factors = [hidden.index_select(0, torch.from_numpy(distinct).to(hidden.device)), weight]
        if isinstance(self.w_out, LoraLinear) and self.w_out.enabled:
            factors += [self.w_out.project_down(factors[0]), self.w_out.up_factor()]
        factors = [cast_once(factor) for factor in factors]
        if top:
            likeliest = likeliest_tokens(factors, top, self.settings)
            ranked = likeliest[torch.from_numpy(rows).to(hidden.device), (-targets - 1).clamp(min=0)]
            targets = torch.where(targets < 0, ranked, targets)
        logprobs, entropy = chunked_logprobs(factors, rows, targets, temperature, self.settings)
        return HeadOutput(logprobs, entropy, targets if top else None)


class ScoreHead(nn.Module):
    """One number at each target, as in transformers' sequence classifiers."""

    def __init__(self, norm: nn.Module, d_model: int, device: str):
        super().__init__()
        self.norm = norm
        self.score = nn.Linear(d_model, 1, bias=False, device=device)

    def forward(self, x: Tensor, *, rows: np.ndarray, **unused: Any) -> HeadOutput:
        hidden = x[0].index_select(0, torch.from_numpy(rows).to(x.device))
        # A margin between two scores is small beside them: bfloat16 would round it away.
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(self.norm(hidden).float(), self.score.weight.float()).flatten()
        return HeadOutput(scores.clone(), torch.zeros_like(scores))

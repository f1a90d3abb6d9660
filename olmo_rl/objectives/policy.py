"""The policy-gradient losses, token by token.

Each token has three log-probs: `sampler` from the engine, `old` from the learner before this step's first update, and
`new`. The ratio r = exp(new - old) is clipped; rho = exp(old - sampler) corrects for staleness and engine rounding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from olmo_core.config import Config
from torch import Tensor

from olmo_rl import metric_names
from olmo_rl.errors import UsageError, suggest
from olmo_rl.objectives.kl import kl_estimate


def dapo(new: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def cispo(new: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return -advantages * ratio.detach().clamp(max=1 + high) * new, ratio > 1 + high


POLICY_LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor, float, float], tuple[Tensor, Tensor]]] = {
    "dapo": dapo,
    "cispo": cispo,
}
"""Each returns the loss, and where it was clipped."""


@dataclass
class PolicyLossConfig(Config):
    name: str = "dapo"
    """`dapo` or `cispo`."""
    clip_low: float = 0.2
    """DAPO clips the ratio below 1 minus this."""
    clip_high: float = 0.272
    """Both losses clip the ratio above 1 plus this."""
    rho_cap: float | None = 2.0
    """The limit of the learner-to-sampler ratio; null for none."""
    rho_floor: float | None = None
    """A lower limit for that ratio."""
    rho_outside: Literal["clamp", "mask"] = "clamp"
    """What happens to a token whose ratio is outside the limits."""
    old_from_sampler: bool = False
    """Takes the engine's log-probs as the old ones, so that clipping alone handles staleness."""
    kl_weight: float = 0.0
    """The weight of the KL divergence from the reference policy. At 0 there is no reference."""
    kl_estimator: Literal[0, 1, 2, 3] = 2
    """With d = new - reference: 0 is d, 1 is d²/2, 2 is expm1(-d) + d, 3 is ratio × d."""
    average: Literal["token", "sequence"] = "token"
    """Whether each unmasked token of an update weighs the same, or each sequence."""

    def validate(self) -> None:
        if self.name not in POLICY_LOSSES:
            raise UsageError(f"loss.name: there is no loss '{self.name}'. {suggest(self.name, POLICY_LOSSES)}")
        for name in ("clip_low", "clip_high", "kl_weight", "rho_floor"):
            if (getattr(self, name) or 0) < 0:
                raise UsageError(f"loss.{name} must be 0 or more.")
        if self.rho_cap is not None and (self.rho_cap <= 0 or self.rho_cap < (self.rho_floor or 0)):
            raise UsageError("loss.rho_cap must be above 0, and at least loss.rho_floor.")

    def __call__(self, new: Tensor, entropy: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """`inputs` has the sampler's `logprobs`, `advantages` and `weights`; and may have `old` and `reference`."""
        sampler, weights = inputs["logprobs"], inputs["weights"]
        old = sampler if self.old_from_sampler else inputs.get("old", new.detach())
        ratio = torch.exp(new - old)
        raw_rho = torch.exp(old - sampler)
        rho = raw_rho.clamp(self.rho_floor or 0.0, self.rho_cap)
        limited = rho != raw_rho
        if self.rho_outside == "mask":
            rho = rho.masked_fill(limited, 0.0)
        loss, clipped = POLICY_LOSSES[self.name](new, ratio, inputs["advantages"], self.clip_low, self.clip_high)
        loss = rho * loss * weights
        metrics = {
            metric_names.POLICY_LOSS: loss,
            metric_names.CLIPPED_SHARE: clipped,
            metric_names.ENTROPY: entropy,
            metric_names.RATIO: ratio,
            metric_names.RHO_LIMITED_SHARE: limited,
            metric_names.LOGPROB_GAP: (inputs.get("old", new) - sampler).abs(),
        }
        if self.kl_weight:
            kl = kl_estimate(self.kl_estimator, new, inputs["reference"], ratio)
            metrics |= {metric_names.KL_LOSS: self.kl_weight * kl * weights, metric_names.KL: kl}
            loss = loss + metrics[metric_names.KL_LOSS]
        return loss, {name: value.detach().float() for name, value in metrics.items()}

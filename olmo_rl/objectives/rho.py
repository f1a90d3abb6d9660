"""The weight that corrects for the gap between sampler and learner, and the masks that drop tokens by it.

rho = exp(old - sampler). Capping it is truncated importance sampling; masking outside a band is IcePop (arXiv
2510.18855); the mask by total variation is VACO's (arXiv 2603.01365). The rules are those of open-instruct's flags.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from olmo_rl.objectives.losses import Inputs
from olmo_rl.objectives.sequences import sequence_mean


@dataclass(frozen=True)
class RhoRules:
    """`PolicyLossConfig`'s `rho_` settings, which says what each means."""

    cap: float | None
    floor: float | None
    outside: str
    mask_low: float | None
    mask_high: float | None
    per_sequence: bool
    mask_by_tv: bool

    def apply(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each token's weight, which is 0 where it is masked, and whether a limit or a mask changed it."""
        log_rho = inputs["old"] - inputs["logprobs"]
        has_band = self.mask_low is not None or self.mask_high is not None
        if has_band or self.per_sequence:
            log_rho = log_rho.clamp(-10.0, 10.0)  # One wild token must not decide for its whole sequence.
        raw = torch.exp(sequence_mean(log_rho, inputs) if self.per_sequence else log_rho)
        rho = raw.clamp(self.floor or 0.0, self.cap)
        changed = rho != raw
        if self.outside == "mask":
            rho = rho.masked_fill(changed, 0.0)
        if not has_band:
            return rho, changed

        if self.mask_by_tv:
            distance = sequence_mean(torch.expm1(log_rho).abs(), inputs)
            # Only the tokens whose update would widen the gap are dropped.
            masked = self._is_outside_band(distance) & (inputs["advantages"] * log_rho > 0)
        else:
            masked = self._is_outside_band(raw)
        return rho.masked_fill(masked, 0.0), changed | masked

    def _is_outside_band(self, values: Tensor) -> Tensor:
        return (values < (self.mask_low or 0.0)) | (values > (self.mask_high or math.inf))

"""The loss of a policy's update: the chosen token loss, and what surrounds any of them.

Each token has three log-probs: `sampler` from the engine, `old` from the learner before this step's first update, and
`new`. The ratio r = exp(new - old) is clipped; rho = exp(old - sampler) corrects for staleness and engine rounding.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from olmo_core.config import Config
from torch import Tensor

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.objectives.algorithms.cispo import cispo
from olmo_rl.objectives.algorithms.dapo import dapo
from olmo_rl.objectives.algorithms.dppo import dppo, dppo_kl
from olmo_rl.objectives.algorithms.gspo import gspo
from olmo_rl.objectives.algorithms.sapo import sapo
from olmo_rl.objectives.kl import kl_estimate
from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms
from olmo_rl.objectives.plugins import Plugin, check_choice
from olmo_rl.objectives.rho import RhoRules
from olmo_rl.store.path_fields import PathKind, holds

POLICY_LOSSES: dict[str, Callable[..., Terms]] = {
    "dapo": dapo,
    "cispo": cispo,
    "gspo": gspo,
    "sapo": sapo,
    "dppo": dppo,
    "dppo_kl": dppo_kl,
}


@dataclass
class PolicyLossConfig(Config):
    """The objective of a `PolicyTrainModule`. It is also a token loss, for `Learner.forward_backward`.

    PolicyLossConfig(name="gspo", average="sequence", settings={"epsilon_high": 5e-4})
    """

    name: str | Callable[..., Any] = field(default="dapo", metadata=holds(PathKind.FUNCTION, builtin=POLICY_LOSSES))
    """`dapo`, `cispo`, `gspo`, `sapo`, `dppo`, `dppo_kl`, or your own as `file.py:name`."""
    clip_low: float = 0.2
    """DAPO clips the ratio below 1 minus this."""
    clip_high: float = 0.272
    """DAPO and CISPO clip the ratio above 1 plus this."""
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
    average: Literal["token", "sequence", "constant"] = "token"
    """Each unmasked token of an update weighs the same, or each episode, or the sum is divided by a constant."""
    denominator: float | None = None
    """That constant. Unset, it is Dr. GRPO's: the update's unmasked episodes times `data_loader.max_tokens`."""
    rho_mask_low: float | None = None
    """A token whose learner-to-sampler ratio is below this is dropped, whatever the limits do to the others."""
    rho_mask_high: float | None = None
    """Likewise above this."""
    rho_per_sequence: bool = False
    """Gives every token the geometric mean of that ratio over its sequence, as its weight and for the masks."""
    rho_mask_by_tv: bool = False
    """The masks bound a sequence's mean distance of that ratio from 1, and drop only the tokens that would widen it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The loss's own keyword arguments, such as `epsilon_high` for `gspo`."""

    def validate(self) -> None:
        check_choice("train_module.loss.name", self.name, POLICY_LOSSES)
        for name in ("clip_low", "clip_high", "kl_weight", "rho_floor"):
            if (getattr(self, name) or 0) < 0:
                raise UsageError(f"loss.{name} must be 0 or more.")
        for name in ("denominator", "rho_mask_low", "rho_mask_high"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UsageError(f"loss.{name} must be above 0, or null, not {value}.")
        if self.rho_cap is not None and (self.rho_cap <= 0 or self.rho_cap < (self.rho_floor or 0)):
            raise UsageError("loss.rho_cap must be above 0, and at least loss.rho_floor.")
        if (self.rho_mask_low or 0) > (self.rho_mask_high or math.inf):
            raise UsageError("loss.rho_mask_low is above loss.rho_mask_high, which would drop every token.")
        if self.rho_mask_by_tv and self.rho_mask_low is None and self.rho_mask_high is None:
            raise UsageError("loss.rho_mask_by_tv needs a bound: set loss.rho_mask_high.")
        if self.denominator is not None and self.average != "constant":
            raise UsageError("loss.denominator is used only with loss.average=constant: set that too.")
        if self.name in ("dppo", "dppo_kl") and (changed := self.changed("rho_")):
            raise UsageError(f"{self.name} takes its ratio against the sampler, and has no rho: remove {changed[0]}.")
        if self.is_built_in:
            self.build()  # Ours load no file, so their settings can be checked now.

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.name, str) and self.name in POLICY_LOSSES

    def warnings(self) -> list[str]:
        """Of settings that are allowed, but seldom meant."""
        found = []
        if self.name in ("gspo", "sapo") and self.average == "token":
            found.append(f"{self.name} as published weighs each sequence the same: train_module.loss.average=sequence.")
        if self.name == "cispo" and self.changed("clip_low"):
            found.append("cispo has no lower clip, so train_module.loss.clip_low has no effect.")
        return found

    def changed(self, prefix: str) -> list[str]:
        """The keys that begin so and are not at their defaults."""
        fields = [f for f in dataclasses.fields(self) if f.name.startswith(prefix)]
        return [f"loss.{f.name}" for f in fields if getattr(self, f.name) != f.default]

    def build(self, teacher_weight: float = 0.0) -> "PolicyLoss":
        return PolicyLoss(self, teacher_weight)

    def __call__(self, new: Tensor, entropy: Tensor, inputs: Inputs) -> Terms:
        """`inputs` has the sampler's `logprobs`, `advantages` and `weights`; and may have `old` and `reference`."""
        return self.build()(new, entropy, inputs)


class PolicyLoss:
    """Completes the inputs, calls the chosen loss, and adds the KL term and the metrics that every run logs."""

    def __init__(self, config: PolicyLossConfig, teacher_weight: float) -> None:
        self._config, self._teacher_weight = config, teacher_weight
        self._rho = RhoRules(
            cap=config.rho_cap,
            floor=config.rho_floor,
            outside=config.rho_outside,
            mask_low=config.rho_mask_low,
            mask_high=config.rho_mask_high,
            per_sequence=config.rho_per_sequence,
            mask_by_tv=config.rho_mask_by_tv,
        )
        self.plugin = Plugin(
            "train_module.loss.name",
            config.name,
            POLICY_LOSSES,
            arguments=("logprobs", "entropy", "inputs"),
            settings=config.settings,
            settings_key="train_module.loss.settings",
            offered={"clip_low": config.clip_low, "clip_high": config.clip_high},
        )
        self._check_settings()

    def _check_settings(self) -> None:
        config, settings = self._config, self.plugin.settings
        for name in config.settings.keys() & {"clip_low", "clip_high"}:
            raise UsageError(f"Set train_module.loss.{name}, not train_module.loss.settings.{name}.")
        for key in config.changed("clip_"):
            # Scripts for open-instruct give CISPO both bounds; the train module warns of the idle one.
            if key.removeprefix("loss.") not in settings and config.name != "cispo":
                raise self.plugin.mistake(f"does not take {key}: remove it. The loss's own are in loss.settings.")
        if self.plugin.is_built_in:
            for name in config.settings:
                if not isinstance(settings[name], int | float) or not 0 < settings[name] < math.inf:
                    raise UsageError(f"loss.settings.{name} must be a number above 0, not {settings[name]!r}.")

    def __call__(self, new: Tensor, entropy: Tensor, given: Inputs) -> Terms:
        config, inputs = self._config, dict(given)
        sampler = inputs["logprobs"]
        # With no `old`, this is the step's first update, and the weights are still the old ones.
        before_step = inputs.get("old", new.detach())
        inputs["old"] = sampler if config.old_from_sampler else before_step
        metrics = {}
        if self._teacher_weight:
            # On-policy distillation: a token is as good as the teacher finds it likelier than the student did.
            inputs["advantages"] = inputs["advantages"] + self._teacher_weight * (inputs["teacher"] - inputs["old"])
            metrics[metric_names.TEACHER_KL] = sampler - inputs["teacher"]
        inputs["rho"], rho_limited = self._rho.apply(inputs)

        loss, own_metrics = self._checked(self.plugin(new, entropy, inputs), new)
        clipped = own_metrics.pop(CLIPPED, torch.zeros_like(new)) != 0
        ratio = torch.exp(new - inputs["old"])
        metrics |= {
            metric_names.POLICY_LOSS: loss,
            metric_names.CLIPPED_SHARE: clipped,
            metric_names.HELD_BACK_SHARE: (clipped | (inputs["rho"] * ratio == 0)) & (inputs["advantages"] != 0),
            metric_names.ENTROPY: entropy,
            metric_names.RATIO: ratio,
            metric_names.RHO_LIMITED_SHARE: rho_limited,
            metric_names.LOGPROB_GAP: (before_step - sampler).abs(),
        }
        for name, values in own_metrics.items():
            metrics[metric_names.LOSS_FIGURE.format(NAME=name)] = values
        if config.kl_weight:
            kl = kl_estimate(config.kl_estimator, new, inputs["reference"], ratio)
            metrics[metric_names.KL] = kl
            metrics[metric_names.KL_LOSS] = config.kl_weight * kl * inputs["weights"]
            loss = loss + metrics[metric_names.KL_LOSS]
        return loss, {name: value.detach().float() for name, value in metrics.items()}

    def _checked(self, returned: Any, logprobs: Tensor) -> Terms:
        """A metric may be one number for the pack, which then counts for each of its tokens."""
        if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
            raise self.plugin.mistake("must return a pair: each token's loss, and a dict of metrics, such as {}.")
        loss, metrics = returned
        if not isinstance(loss, Tensor) or loss.shape != logprobs.shape:
            raise self.plugin.mistake('must return a loss for each token, times inputs["weights"]. They are summed.')
        if logprobs.requires_grad and not loss.requires_grad:
            raise self.plugin.mistake("has no gradient: compute it with torch, from the log-probs or the entropy.")
        per_token = {}
        for name, values in metrics.items():
            try:
                per_token[name] = torch.as_tensor(values, device=logprobs.device).expand_as(logprobs)
            except (TypeError, ValueError, RuntimeError):
                raise self.plugin.mistake(f"must give its metric '{name}' as a number, or one a token.") from None
        return loss, per_token

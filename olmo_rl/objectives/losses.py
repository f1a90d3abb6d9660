"""The type of a per-token loss, and Tinker's losses with its meanings and defaults. The learner sums them."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real

import torch
from torch import Tensor

from olmo_rl.errors import UsageError, suggest
from olmo_rl.objectives.sequences import sequence_mean

Inputs = Mapping[str, Tensor]
Terms = tuple[Tensor, dict[str, Tensor]]
TokenLoss = Callable[[Tensor, Tensor, Inputs], Terms]
"""From (log-probs, entropies, `loss_fn_inputs`) to a loss and metrics, all flat over a pack's targets.

Samples share packs, so a token's loss may depend only on its own sequence, which `inputs["sequence_ids"]` tells. Those
and the targets are integers, and the other inputs float32.
"""
CLIPPED = "clipped"
"""The metric by which a policy's loss marks the tokens that it clipped."""


def cross_entropy(logprobs: Tensor, entropy: Tensor, inputs: Inputs) -> Terms:
    return -logprobs * inputs["weights"], {}


def importance_sampling(logprobs: Tensor, entropy: Tensor, inputs: Inputs) -> Terms:
    return -(logprobs - inputs["logprobs"]).exp() * inputs["advantages"], {}


def ppo(
    logprobs: Tensor, entropy: Tensor, inputs: Inputs, clip_low_threshold: float = 0.8, clip_high_threshold: float = 1.2
) -> Terms:
    ratio = (logprobs - inputs["logprobs"]).exp()
    plain = -ratio * inputs["advantages"]
    clipped = -ratio.clamp(clip_low_threshold, clip_high_threshold) * inputs["advantages"]
    return torch.maximum(plain, clipped), {"clipped_tokens": clipped > plain}


def cispo(
    logprobs: Tensor, entropy: Tensor, inputs: Inputs, clip_low_threshold: float = 0.0, clip_high_threshold: float = 4.0
) -> Terms:
    ratio = (logprobs.detach() - inputs["logprobs"]).exp()
    weight = ratio.clamp(clip_low_threshold, clip_high_threshold)
    return -weight * logprobs * inputs["advantages"], {"clipped_tokens": weight != ratio}


def dro(logprobs: Tensor, entropy: Tensor, inputs: Inputs, beta: float = 0.05) -> Terms:
    return 0.5 * beta * (logprobs - inputs["logprobs"]) ** 2 - logprobs * inputs["advantages"], {}


def gspo(
    logprobs: Tensor,
    entropy: Tensor,
    inputs: Inputs,
    clip_low_threshold: float = 1 - 3e-4,
    clip_high_threshold: float = 1 + 4e-4,
) -> Terms:
    """`ppo` with one ratio for a sequence: the geometric mean over the tokens that `sequence_ratio_mask` marks."""
    counted = inputs["sequence_ratio_mask"] != 0
    log_ratios = torch.where(counted, logprobs.detach() - inputs["logprobs"], 0)
    log_ratio = sequence_mean(log_ratios, inputs) / sequence_mean(counted.float(), inputs).clamp(min=1e-12)
    # With these as the sampler's log-probs, each token has its sequence's ratio, and its own log-prob's gradient.
    shifted = {**inputs, "logprobs": logprobs.detach() - log_ratio}
    return ppo(logprobs, entropy, shifted, clip_low_threshold, clip_high_threshold)


_POLICY_INPUTS = ("logprobs", "advantages")
LOSSES: dict[str, tuple[Callable[..., Terms], tuple[str, ...]]] = {
    "cross_entropy": (cross_entropy, ("weights",)),
    "importance_sampling": (importance_sampling, _POLICY_INPUTS),
    "ppo": (ppo, _POLICY_INPUTS),
    "cispo": (cispo, _POLICY_INPUTS),
    "dro": (dro, _POLICY_INPUTS),
    "gspo": (gspo, (*_POLICY_INPUTS, "sequence_ratio_mask")),
}


def resolve_loss(loss_fn: str | TokenLoss, settings: Mapping[str, float] | None) -> tuple[TokenLoss, tuple[str, ...]]:
    """The loss with its settings bound, and the keys of `loss_fn_inputs` that it is known to need."""
    settings = settings or {}
    if callable(loss_fn):
        return functools.partial(loss_fn, **settings), ()
    if loss_fn not in LOSSES:
        raise UsageError(f"Unknown loss '{loss_fn}'. {suggest(str(loss_fn), LOSSES)}")
    function, needs = LOSSES[loss_fn]
    defaults = {name: option.default for name, option in list(inspect.signature(function).parameters.items())[3:]}
    for name, value in settings.items():
        if name not in defaults:
            hint = suggest(name, defaults) if defaults else "It has none."
            raise UsageError(f"The loss '{loss_fn}' has no setting '{name}'. {hint}")
        if not isinstance(value, Real) or not float(value) >= 0:
            raise UsageError(f"The setting '{name}' of the loss '{loss_fn}' must be a number from 0 up, not {value!r}.")
    # As a float32, a larger number would raise in the middle of a pass.
    settings = {name: math.inf if value > torch.finfo(torch.float32).max else value for name, value in settings.items()}
    chosen = {**defaults, **settings}
    if chosen.get("clip_low_threshold", 0) > chosen.get("clip_high_threshold", 0):
        raise UsageError("clip_low_threshold is above clip_high_threshold. Both bound the ratio, as 0.8 and 1.2 do.")
    return functools.partial(function, **settings), needs

"""GSPO (arXiv 2507.18071): one ratio for a whole sequence, the geometric mean of its tokens' ratios."""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms
from olmo_rl.objectives.sequences import sequence_mean


def gspo(
    logprobs: Tensor, entropy: Tensor, inputs: Inputs, epsilon_low: float = 3e-4, epsilon_high: float = 4e-4
) -> Terms:
    """A mean over a sequence moves far less than one token does, which is why these bounds are so narrow."""
    log_ratio = sequence_mean(logprobs.detach() - inputs["old"], inputs)
    # Each token has its sequence's ratio as its value, and its own log-prob's gradient.
    ratio = torch.exp(log_ratio + (logprobs - logprobs.detach()))
    plain = -inputs["advantages"] * ratio
    clipped = -inputs["advantages"] * ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    return inputs["rho"] * torch.maximum(plain, clipped) * inputs["weights"], {CLIPPED: clipped > plain}

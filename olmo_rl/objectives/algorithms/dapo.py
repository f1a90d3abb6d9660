"""DAPO (arXiv 2503.14476): PPO's clipped loss, with more room above a ratio of 1 than below."""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms


def dapo(logprobs: Tensor, entropy: Tensor, inputs: Inputs, clip_low: float, clip_high: float) -> Terms:
    ratio = torch.exp(logprobs - inputs["old"])
    plain = -inputs["advantages"] * ratio
    clipped = -inputs["advantages"] * ratio.clamp(1 - clip_low, 1 + clip_high)
    return inputs["rho"] * torch.maximum(plain, clipped) * inputs["weights"], {CLIPPED: clipped > plain}

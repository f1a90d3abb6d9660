"""CISPO (arXiv 2506.13585): the ratio is a capped weight, so a token past the cap keeps a gradient."""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms


def cispo(logprobs: Tensor, entropy: Tensor, inputs: Inputs, clip_high: float) -> Terms:
    ratio = torch.exp(logprobs.detach() - inputs["old"])
    loss = -inputs["advantages"] * ratio.clamp(max=1 + clip_high) * logprobs
    return inputs["rho"] * loss * inputs["weights"], {CLIPPED: ratio > 1 + clip_high}

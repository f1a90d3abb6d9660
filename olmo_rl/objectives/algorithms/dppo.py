"""DPPO (arXiv 2602.04879): bounds the change of a token's probability, not of its ratio, so rare tokens can grow.

A token is dropped once it has moved too far from the sampler's probability, in the direction that its advantage pushes
it. The ratio is taken against the sampler too, so it corrects for staleness, and `rho` has no part.
"""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms


def dppo(logprobs: Tensor, entropy: Tensor, inputs: Inputs, delta: float = 0.2) -> Terms:
    """Too far is a difference in probability of over `delta`."""
    distance = (logprobs.detach().exp() - inputs["logprobs"].exp()).abs()
    return _loss(logprobs, inputs, distance > delta)


def dppo_kl(logprobs: Tensor, entropy: Tensor, inputs: Inputs, delta: float = 0.05) -> Terms:
    """Too far is a KL divergence of over `delta`, between the two-way choices of this token or any other."""
    new, sampler = logprobs.detach(), inputs["logprobs"]
    new_rest = -torch.expm1(new).clamp(max=-1e-8)
    sampler_rest = -torch.expm1(sampler).clamp(max=-1e-8)
    divergence = sampler.exp() * (sampler - new) + sampler_rest * torch.log(sampler_rest / new_rest)
    return _loss(logprobs, inputs, divergence > delta)


def _loss(logprobs: Tensor, inputs: Inputs, is_far: Tensor) -> Terms:
    log_ratio = logprobs - inputs["logprobs"]
    dropped = is_far & (inputs["advantages"] * log_ratio > 0)
    loss = -inputs["advantages"] * log_ratio.masked_fill(dropped, -torch.inf).exp()
    return loss * inputs["weights"], {CLIPPED: dropped}

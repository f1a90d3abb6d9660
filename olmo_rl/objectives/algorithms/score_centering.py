"""Score centering (arXiv 2609.20807): REINFORCE, less the drift that a sampler other than the learner brings.

Under the sampler's distribution q, the mean of the gradient of log p is not zero, and pulls p towards q whatever the
rewards are. That mean is subtracted: exactly over q's likeliest tokens, and beyond them as if q were a multiple of p.
"""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import Inputs, Terms

_LEAST_TAIL = 1e-6


def score_centering(logprobs: Tensor, entropy: Tensor, inputs: Inputs, width: int) -> Terms:
    """Each position has `width` targets: its sampled token, and then the sampler's likeliest.

    `inputs["logprobs"]` holds the sampler's log-probs, with minus infinity for a cell that is empty.
    """
    learner, sampler = logprobs.view(-1, width), inputs["logprobs"].view(-1, width)
    q = sampler[:, 1:].exp()
    p = torch.where(sampler[:, 1:].isneginf(), 0, learner[:, 1:].detach().exp())
    tail_ratio = _tail(q) / _tail(p)
    weights = torch.cat([torch.ones_like(tail_ratio), tail_ratio * p - q], dim=1)
    return -inputs["advantages"] * weights.flatten() * logprobs, {}


def _tail(probabilities: Tensor) -> Tensor:
    return (1 - probabilities.sum(1, keepdim=True)).clamp(min=_LEAST_TAIL)

"""SAPO (arXiv 2511.20347): a smooth gate in place of the clip. Its slope is 1 at a ratio of 1, and fades both ways."""

import torch
from torch import Tensor

from olmo_rl.objectives.losses import CLIPPED, Inputs, Terms


def sapo(
    logprobs: Tensor, entropy: Tensor, inputs: Inputs, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> Terms:
    ratio = torch.exp(logprobs - inputs["old"])
    tau = torch.where(inputs["advantages"] > 0, tau_positive, tau_negative)
    gate = torch.sigmoid(tau * (ratio - 1))
    loss = -inputs["advantages"] * 4 / tau * gate
    # Far enough out, the gate rounds to one of its ends, and no gradient is left.
    is_shut = (gate == 1) | (ratio == 0)
    return inputs["rho"] * loss * inputs["weights"], {CLIPPED: is_shut}

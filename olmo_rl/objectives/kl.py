"""Per-token estimates of KL(policy || reference), numbered as in open-instruct."""

import torch


def kl_estimate(estimator: int, new: torch.Tensor, reference: torch.Tensor, ratio: torch.Tensor) -> torch.Tensor:
    difference = (new - reference).clamp(-40.0, 40.0)  # Beyond this, the exponential overflows.
    if estimator == 0:
        return difference
    if estimator == 1:
        return difference.square() / 2
    if estimator == 2:
        return torch.expm1(-difference) + difference
    return ratio * difference

"""The loss of a reward model."""

import torch.nn.functional as F
from torch import Tensor


def pairwise_loss(
    chosen: Tensor, rejected: Tensor, margins: Tensor, centering: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean of `-logsigmoid(chosen - rejected - margin) + centering * (chosen + rejected)²`, and its metrics."""
    lead = chosen - rejected
    loss = (-F.logsigmoid(lead - margins) + centering * (chosen + rejected) ** 2).mean()
    metrics = {
        "accuracy": (lead > 0).float().mean(),
        "margin": lead.mean(),
        "mean_reward": (chosen + rejected).mean() / 2,
    }
    return loss, {name: value.detach() for name, value in {"loss": loss, **metrics}.items()}

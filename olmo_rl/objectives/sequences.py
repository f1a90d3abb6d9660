"""For losses that couple the tokens of a sequence. A sequence is never split between packs."""

from collections.abc import Mapping

import torch
from torch import Tensor


def sequence_mean(values: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """For each token, the mean of `values` over the sampled tokens of its sequence. It is differentiable.

    >>> sequence_mean(torch.tensor([1.0, 3.0, 5.0]), {"sequence_ids": torch.tensor([0, 0, 1])})
    tensor([2., 2., 5.])
    """
    # A scatter would take fewer steps, but on a GPU it adds in no fixed order.
    lengths = torch.unique_consecutive(inputs["sequence_ids"], return_counts=True)[1]
    return torch.cat([part.mean().expand_as(part) for part in values.split(lengths.tolist())])

"""A dropless mixture of experts, as two functions that the learner and the embedded engine share.

OLMo-core's own modules need Triton to sort tokens, and without one more package they loop over experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_rl.nn.families.base import Experts


class Routing(NamedTuple):
    """Each is (token, choice)."""

    experts: Tensor
    weights: Tensor
    own_choice: Tensor
    """The experts that the router ranks highest, which differ from `experts` only where those were given."""


def route(logits: Tensor, experts: Experts, given: Tensor | None = None) -> Routing:
    """Chooses each token's experts, or takes them from `given`, in which -1 leaves a token to the router.

    Either way they are weighted by the router's own probabilities, so it keeps its gradient.
    """
    probabilities = logits.float().softmax(-1)
    own_choice = probabilities.detach().topk(experts.per_token).indices
    chosen = own_choice if given is None else torch.where(given < 0, own_choice, given)
    weights = probabilities.gather(1, chosen)
    if experts.weights_sum_to_one:
        weights = weights / weights.sum(-1, keepdim=True)
    return Routing(chosen, weights.to(logits.dtype), own_choice)


def mix(x: Tensor, routing: Routing, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each token's experts. The weights are (expert, outputs, inputs).

    Tokens are sorted by expert, so that one grouped product serves all experts, and nothing waits for the host.
    """
    tokens, per_token = routing.experts.shape
    sorted_experts, order = routing.experts.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(len(gate), device=x.device), right=True, out_int32=True)
    # Both moves are permutations. Their gradients then add nothing at repeated indices, in no fixed order.
    inputs = x.repeat_interleave(per_token, 0).index_select(0, order)
    hidden = F.silu(F.grouped_mm(inputs, gate.mT, offs=ends)) * F.grouped_mm(inputs, up.mT, offs=ends)
    outputs = F.grouped_mm(hidden, down.mT, offs=ends).index_select(0, order.argsort())
    return (outputs.view(tokens, per_token, -1) * routing.weights[..., None]).sum(1, dtype=x.dtype)

"""A feed-forward layer that keeps half as much for the backward pass."""

import torch
from olmo_core.nn.feed_forward import FeedForward
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from olmo_rl.nn.precision import cast_once


class LeanFeedForward(FeedForward):
    """Keeps its two wide projections, and computes the activation and their product again.

    No matrix product is repeated: the recomputation stops as soon as it has the input of the last one.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x)
        x = cast_once(x)
        return checkpoint(self._project_down, self.w1(x), self.w3(x), use_reentrant=False, preserve_rng_state=False)

    def _project_down(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.w2(self.activation_fn(gate) * up)

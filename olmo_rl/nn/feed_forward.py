"""A feed-forward layer that keeps half as much for the backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.nn.feed_forward import FeedForward, FeedForwardConfig
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from olmo_rl.nn.precision import cast_once


@dataclass
class LeanFeedForwardConfig(FeedForwardConfig):
    def build(self, d_model: int, *, dtype: Any = None, init_device: str = "cpu") -> "LeanFeedForward":
        return LeanFeedForward(
            d_model=d_model,
            hidden_size=self.hidden_size,
            bias=bool(self.bias),
            activation=self.activation,
            init_device=init_device,
        )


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

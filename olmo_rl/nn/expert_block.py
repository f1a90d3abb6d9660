"""A transformer block whose feed-forward layer is a mixture of experts."""

from dataclasses import dataclass
from typing import Any

from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.transformer import TransformerBlock, TransformerBlockConfig
from torch import Tensor, nn

from olmo_rl.nn.experts import mix, route
from olmo_rl.nn.families.base import Experts
from olmo_rl.nn.precision import cast_once


@dataclass(kw_only=True)
class MixtureConfig(FeedForwardConfig):
    """`hidden_size` is one expert's."""

    experts: Experts

    def build(self, d_model: int, *, dtype: Any = None, init_device: str = "cpu") -> Any:
        return Mixture(d_model, self.hidden_size, self.experts, init_device)


class Mixture(nn.Module):
    """Each projection holds all experts' weights, one below the other, so that FSDP divides them evenly."""

    def __init__(self, d_model: int, hidden_size: int, experts: Experts, device: str):
        super().__init__()
        self.settings = experts
        self.router = nn.Linear(d_model, experts.count, bias=False, device=device)
        self.gates = nn.Linear(d_model, experts.count * hidden_size, bias=False, device=device)
        self.ups = nn.Linear(d_model, experts.count * hidden_size, bias=False, device=device)
        self.downs = nn.Linear(hidden_size, experts.count * d_model, bias=False, device=device)

    def forward(self, x: Tensor, routes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the experts that the router itself would choose for each token."""
        tokens = cast_once(x).flatten(0, -2)
        routing = route(self.router(tokens), self.settings, routes)
        stacks = []
        for projection in (self.gates, self.ups, self.downs):
            stacks.append(cast_once(projection.weight).unflatten(0, (self.settings.count, -1)))
        return mix(tokens, routing, *stacks).view(x.shape), routing.own_choice


@dataclass
class ExpertBlockConfig(TransformerBlockConfig):
    def build(self, **options: Any) -> "ExpertBlock":
        assert self.feed_forward is not None and self.layer_norm is not None
        return ExpertBlock(
            sequence_mixer=self.sequence_mixer, feed_forward=self.feed_forward, layer_norm=self.layer_norm, **options
        )


class ExpertBlock(TransformerBlock):
    """For a pack it also returns its router's choices. As a result, they are not counted again by a recomputation."""

    def forward(self, x: Tensor, *, loss_div_factor: Any = None, routes: Tensor | None = None, **kwargs: Any) -> Any:
        hidden = x + self.attention(self.attention_norm(x), **kwargs)
        update, own_choice = self.feed_forward(self.feed_forward_norm(hidden), routes)
        return (hidden + update, own_choice) if "view" in kwargs else hidden + update

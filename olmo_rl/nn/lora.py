"""Low-rank adapters on a linear layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_rl.nn.config import LoraConfig


class LoraLinear(nn.Linear):
    """Computes with `weight + scale * lora_b @ lora_a`, and never forms that matrix."""

    def __init__(self, base: nn.Linear, config: LoraConfig):
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.lora_a = nn.Parameter(torch.empty(config.rank, base.in_features, device=base.weight.device))
        self.lora_b = nn.Parameter(torch.empty(base.out_features, config.rank, device=base.weight.device))
        self.scale = config.alpha / config.rank
        self.enabled = True

    def project_down(self, x: Tensor) -> Tensor:
        return F.linear(x, self.lora_a) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return super().forward(x)
        # The large product comes last, where a checkpoint's recomputation stops short of it.
        return F.linear(self.project_down(x), self.lora_b) + super().forward(x)


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """Freezes the model, all but a scalar head, and adapts the chosen layers."""
    chosen = {"attention": config.attention, "feed_forward": config.mlp, "lm_head": config.unembedding}
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        parent, _, child = name.rpartition(".")
        if child == "score":
            module.requires_grad_(True)
        elif isinstance(module, nn.Linear) and chosen[parent.rpartition(".")[2]]:
            model.set_submodule(name, LoraLinear(module, config))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside, the model is the one that was loaded."""
    layers = [module for module in model.modules() if isinstance(module, LoraLinear)]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True

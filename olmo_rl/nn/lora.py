"""Low-rank adapters on a linear layer."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_rl.nn.config import LoraConfig


class LoraLinear(nn.Linear):
    """Computes with `weight + scale * lora_b @ lora_a`, and never forms that matrix."""

    def __init__(self, base: nn.Linear, config: LoraConfig | None):
        """With no `config` it is a slot: the plain layer, until `hold` gives it factors that stay their owner's."""
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.enabled = config is not None
        if config is not None:
            self.lora_a = nn.Parameter(torch.empty(config.rank, base.in_features, device=base.weight.device))
            self.lora_b = nn.Parameter(torch.empty(base.out_features, config.rank, device=base.weight.device))
            self.scale = config.alpha / config.rank

    def hold(self, factors: tuple[Tensor, Tensor] | None, scale: float = 1.0) -> None:
        """Fills or empties a slot. The factors are not registered, so that FSDP leaves them whole."""
        down, up = factors or (None, None)
        vars(self).update(lora_a=down, lora_b=up, scale=scale, enabled=factors is not None)

    def project_down(self, x: Tensor) -> Tensor:
        return F.linear(x, self._like_weight(self.lora_a)) * self.scale

    def up_factor(self) -> Tensor:
        return self._like_weight(self.lora_b)

    def _like_weight(self, factor: Tensor) -> Tensor:
        """FSDP rounds only the parameters that it shards, and there is no autocast under it."""
        return factor if torch.is_autocast_enabled(factor.device.type) else factor.to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return super().forward(x)
        # The large product comes last, where a checkpoint's recomputation stops short of it.
        return F.linear(self.project_down(x), self.up_factor()) + super().forward(x)


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """Freezes the model, all but a scalar head, and adapts the chosen layers."""
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith(".score"):
            module.requires_grad_(True)
        elif isinstance(module, nn.Linear) and is_adapted(name, config):
            model.set_submodule(name, LoraLinear(module, config))


def add_slots(model: nn.Module, config: LoraConfig) -> dict[str, LoraLinear]:
    """Makes room for the factors of any rank in the layers that `config` chooses. Returns those layers by name."""
    slots = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and is_adapted(name, config):
            slots[name] = LoraLinear(module, None)
            model.set_submodule(name, slots[name])
    return slots


def is_adapted(layer: str, config: LoraConfig) -> bool:
    """By OLMo-core's name of a linear layer."""
    chosen = {"attention": config.attention, "feed_forward": config.mlp, "lm_head": config.unembedding}
    return chosen[layer.split(".")[-2]]


def initial_factor(name: str, shape: tuple[int, ...], seed: int = 0) -> Tensor:
    """An adapter starts so that it changes nothing. The values depend on no layout and no other parameter."""
    if name.endswith("lora_b"):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed % 2**32))
    return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)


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

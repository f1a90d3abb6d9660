"""Building an OLMo-core optimizer, and reaching its state without changing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from olmo_core.optim import OptimConfig
from torch import Tensor, nn


def build_optimizer(config: OptimConfig, model: nn.Module) -> torch.optim.Optimizer:
    """Only parameters that need a gradient get state. A fused step passes over them once."""
    if getattr(config, "fused", False) is None and getattr(config, "foreach", None) is None and not config.compile:
        config = dataclasses.replace(config, fused=True)  # type: ignore[call-arg]
    return config.build(model)


@torch.no_grad()
def optimizer_state(optim: torch.optim.Optimizer, trained: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """The live state tensors by parameter name. Settings such as the learning rate stay the config's."""
    if not optim.state:
        # A load needs tensors to fill, and only a step makes them. This one has no effect, and is then uncounted.
        gradients = [parameter.grad for parameter in trained.values()]
        rates = [group["lr"] for group in optim.param_groups]
        for parameter in trained.values():
            parameter.grad = torch.zeros_like(parameter)
        for group in optim.param_groups:
            group["lr"] = group["lr"] * 0
        optim.step()
        for parameter, gradient in zip(trained.values(), gradients, strict=True):
            parameter.grad = gradient
            for value in optim.state[parameter].values():
                value.zero_()
        for group, rate in zip(optim.param_groups, rates, strict=True):
            group["lr"] = rate
    return {name: dict(optim.state[parameter]) for name, parameter in trained.items()}

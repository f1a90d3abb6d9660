"""Building an OLMo-core optimizer, and reaching its state without changing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from olmo_core.optim import OptimConfig
from torch import Tensor, nn

from olmo_rl.errors import UsageError, suggest


def build_optimizer(config: OptimConfig, model: nn.Module) -> torch.optim.Optimizer:
    """Only parameters that need a gradient get state. A fused step passes over them once."""
    if getattr(config, "fused", False) is None and getattr(config, "foreach", None) is None and not config.compile:
        config = dataclasses.replace(config, fused=True)  # type: ignore[call-arg]
    return config.build(model)


def change_settings(optim: torch.optim.Optimizer, settings: Mapping[str, Any]) -> None:
    """Sets them in every parameter group."""
    for name, value in settings.items():
        if name not in optim.defaults:
            raise UsageError(f"The optimizer has no setting '{name}'. {suggest(name, optim.defaults)}")
        numbers = np.asarray(value, dtype=float)
        if numbers.shape != np.shape(optim.defaults[name]) or not np.all((numbers >= 0) & np.isfinite(numbers)):
            raise UsageError(f"The optimizer's {name} cannot be {value!r}: give a value like {optim.defaults[name]}.")
    for group in optim.param_groups:
        group.update(settings)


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
            if "step" in optim.state[parameter]:
                optim.state[parameter]["step"].zero_()
        for group, rate in zip(optim.param_groups, rates, strict=True):
            group["lr"] = rate
    return {name: dict(optim.state[parameter]) for name, parameter in trained.items()}

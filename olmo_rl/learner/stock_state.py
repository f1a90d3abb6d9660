"""What a checkpoint needs, beyond our own state, for OLMo-core's `TransformerTrainModule` to load it."""

from collections.abc import Mapping
from typing import Any

import torch

from olmo_rl.nn.checkpoint_weights import HEAD, HEAD_IS_A_COPY


def with_stock_keys(
    state: Mapping[str, Any], optim: torch.optim.Optimizer, trained: Mapping[str, torch.Tensor], tied: bool
) -> dict[str, Any]:
    """Adds the optimizer's settings, and a tied head under its own name. We read neither back."""
    state = dict(state)
    if tied and "embeddings.weight" in trained:
        state["model"] = {**state["model"], HEAD: state["model"]["embeddings.weight"]}
        state[HEAD_IS_A_COPY] = True
    names = {parameter: name for name, parameter in trained.items()}
    groups = [group | {"params": [names[each] for each in group["params"]]} for group in optim.param_groups]
    state["optim"] = {**state["optim"], "param_groups": groups}
    return state

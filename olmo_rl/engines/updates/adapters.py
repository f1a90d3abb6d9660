"""LoRA adapters that reach an engine apart from the weights that they adapt.

Beside `LAYER.weight` such an update has `LAYER.lora_a` and `LAYER.lora_b`, and the layer computes with
`weight + lora_b @ lora_a`. Merging first and rounding to bfloat16 would lose most of a small adapter.
"""

from collections.abc import Mapping

import torch

from olmo_rl.types import Weights

DOWN, UP = ".lora_a", ".lora_b"


def unmerged(weights: Weights) -> Weights:
    """The weights with their adapters apart, if they have any. The other ranks may still run the merged pass."""
    return weights.unmerged() if hasattr(weights, "unmerged") else weights


def merging_is_exact(dtype: torch.dtype) -> bool:
    """To within the rounding of the arithmetic itself. A merged model then decodes faster, at no cost."""
    return dtype == torch.float32


def adapter_shapes(
    given: Mapping[str, tuple[int, ...]], model: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """The shapes that the adapters among `given` must have, to fit the matrices of `model`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in given.items():
        layer = name.removesuffix(DOWN)
        if name.endswith(DOWN) and len(matrix := model.get(f"{layer}.weight", ())) == 2:
            rank, (outputs, inputs) = shape[0], matrix
            shapes |= {layer + DOWN: (rank, inputs), layer + UP: (outputs, rank)}
    return shapes

"""The arithmetic that a pack needs, for MFU. What checkpointing repeats does not count, nor what sharing saves."""

import numpy as np

from olmo_rl.nn.families.base import Architecture
from olmo_rl.nn.packing import Pack


def pack_flops(model: Architecture, pack: Pack, *, backward: bool, weight_gradients: bool, logits: bool) -> int:
    """Twice the multiplications of the matrix products. Each gradient of a product costs as much as the product."""
    rows = len(pack.tokens)
    projections = 2 * model.width * model.head_size * (model.heads + model.key_heads)
    mlp = 3 * model.width * model.mlp_width
    if model.experts is not None:
        mlp = model.experts.per_token * mlp + model.width * model.experts.count
    weights = rows * len(model.layer_types) * (projections + mlp)
    if logits:
        weights += len(np.unique(pack.target_row_array)) * model.width * model.vocab_size

    visible = np.concatenate([np.arange(len(path) - length, len(path)) + 1 for length, path in pack.segments])
    pairs = 0
    for layer_type in set(model.layer_types):
        in_window = np.minimum(visible, model.window(layer_type) or rows)
        pairs += model.layer_types.count(layer_type) * int(in_window.sum())
    attention = 2 * pairs * model.heads * model.head_size

    if not backward:
        return 2 * (weights + attention)
    return 2 * ((3 if weight_gradients else 2) * weights + 3 * attention)

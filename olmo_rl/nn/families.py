"""The model families, by how each differs from Llama. The learner and the embedded engine are both built from this."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Family:
    norms_outputs: bool = False
    """Norms follow attention and the MLP, instead of preceding them."""
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False
    """Queries, keys and values always have a bias, and the output projection never has."""


FAMILIES = {
    "llama": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm="each head"),
    "olmo2": Family(norms_outputs=True, qk_norm="all heads"),
    "olmo3": Family(norms_outputs=True, qk_norm="all heads"),
}
"""By the `model_type` of a Hugging Face config. Sizes, RoPE and sliding windows are read from the config itself."""

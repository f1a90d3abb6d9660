"""Why a model that no family covers cannot be trained."""

from collections.abc import Mapping
from typing import Any

_RECURRENT = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm")
_HYBRID = (
    "bamba",
    "falcon_h1",
    "granitemoehybrid",
    "jamba",
    "kimi_linear",
    "lfm2",
    "lfm2_moe",
    "minimax",
    "nemotron_h",
    "olmo_hybrid",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
    "recurrent_gemma",
    "zamba",
    "zamba2",
)
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_CARRIED_STATE = (
    "a recurrent layer carries a state from token to token, so it can neither share prefixes in a pack "
    "nor use the engine's cache of keys. "
)


def why_unsupported(fields: Mapping[str, Any]) -> str:
    """A sentence about the config.json with these fields, or nothing if there is no reason but the missing family."""
    model_type = fields.get("model_type")
    text_model = fields.get("text_config") or fields
    if model_type in _RECURRENT:
        return f"It is a recurrent model: {_CARRIED_STATE}"
    if model_type in _HYBRID or any(kind in _RECURRENT_LAYERS for kind in text_model.get("layer_types") or []):
        return f"It is a hybrid model, with attention and recurrent layers: {_CARRIED_STATE}"
    if "vision_config" in fields:
        return "It also reads images: save its language model as a folder of its own, and train that. "
    return ""

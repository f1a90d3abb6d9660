"""Mistral: Llama with no biases, and with one sliding window for all layers or for none."""

from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import FULL, GROUPED_HEADS, SLIDING, Architecture, Family


class Mistral(Family):
    model_type = "mistral"
    tiny_models = {"tiny-mistral": {**GROUPED_HEADS, "sliding_window": 16}}

    def layer_types(self, hf_config: Any) -> list[str]:
        # Ministral's configs have this model_type too, and list their layers.
        same_in_all = FULL if hf_config.sliding_window is None else SLIDING
        return getattr(hf_config, "layer_types", None) or [same_in_all] * hf_config.num_hidden_layers

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(super().architecture(hf_config), qkv_bias=False, output_bias=False)

"""Qwen2 and 2.5: queries, keys and values always have a bias, and the output projection never has."""

from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import Architecture, Family


class Qwen2(Family):
    model_type = "qwen2"
    tiny_models = {"tiny-qwen2": {"hidden_size": 128, "num_attention_heads": 4}}

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(super().architecture(hf_config), qkv_bias=True, output_bias=False)

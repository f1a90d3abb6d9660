"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import GROUPED_HEADS, Architecture, Family


class Llama(Family):
    model_type = "llama"
    tiny_models = {"tiny-llama": GROUPED_HEADS}

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(super().architecture(hf_config), mlp_bias=hf_config.mlp_bias)

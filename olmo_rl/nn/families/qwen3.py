"""Qwen3: each head's query and key are normalised."""

from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import GROUPED_HEADS, Architecture, Family


class Qwen3(Family):
    model_type = "qwen3"
    tiny_models = {"tiny-qwen3": {**GROUPED_HEADS, "tie_word_embeddings": True}}

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(super().architecture(hf_config), qk_norm="each head")

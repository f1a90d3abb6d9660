"""OLMo 2: norms follow attention and the MLP, and queries and keys are normalised over all heads together."""

from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import Architecture, BlockNorms, Family


class Olmo2(Family):
    model_type = "olmo2"
    tiny_models = {"tiny-olmo2": {}}

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(
            super().architecture(hf_config),
            norms=BlockNorms(after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm"),
            norm_style="scale_first",
            qk_norm="all heads",
        )

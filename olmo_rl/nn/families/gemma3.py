"""Gemma 3's text models: four norms a block whose weights are offsets from 1, scaled embeddings, and GELU."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import FULL, GROUPED_HEADS, SLIDING, Architecture, BlockNorms, Family


class Gemma3(Family):
    model_type = "gemma3_text"
    tiny_models = {
        "tiny-gemma3": {
            **GROUPED_HEADS,
            "query_pre_attn_scalar": 48,
            "sliding_window": 16,
            "layer_types": [SLIDING, FULL],
        }
    }
    activation = ("hidden_activation", "gelu_pytorch_tanh")

    def unsupported_settings(self, hf_config: Any) -> Iterator[str]:
        yield from super().unsupported_settings(hf_config)
        for field in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
            if getattr(hf_config, field):
                yield f"{field} set, which is not supported"

    def architecture(self, hf_config: Any) -> Architecture:
        return replace(
            super().architecture(hf_config),
            activation="gelu_tanh",
            attention_scale=hf_config.query_pre_attn_scalar**-0.5,
            embedding_scale=hf_config.hidden_size**0.5,
            norms=BlockNorms(
                "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
            ),
            norm_style="one_plus_weight",
            qk_norm="each head",
        )

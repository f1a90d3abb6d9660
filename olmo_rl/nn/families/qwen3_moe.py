"""Qwen3-MoE: Qwen3 with a mixture of experts in every layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import FULL, GROUPED_HEADS, SLIDING, Architecture, Experts
from olmo_rl.nn.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    tiny_models = {
        "tiny-moe": {
            **GROUPED_HEADS,
            "moe_intermediate_size": 64,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
            "tie_word_embeddings": True,
        }
    }

    def unsupported_settings(self, hf_config: Any) -> Iterator[str]:
        yield from super().unsupported_settings(hf_config)
        if hf_config.mlp_only_layers or hf_config.decoder_sparse_step != 1:
            yield "layers with no experts (mlp_only_layers or decoder_sparse_step), which is not supported"

    def layer_types(self, hf_config: Any) -> list[str]:
        return [FULL if hf_config.sliding_window is None else SLIDING] * hf_config.num_hidden_layers

    def architecture(self, hf_config: Any) -> Architecture:
        experts = Experts(hf_config.num_experts, hf_config.num_experts_per_tok, hf_config.norm_topk_prob)
        return replace(super().architecture(hf_config), mlp_width=hf_config.moe_intermediate_size, experts=experts)

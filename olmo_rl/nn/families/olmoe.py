"""OLMoE: a mixture of experts. Its norms come first, as in Llama, and its QK norm spans all heads, as in OLMo 2."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_rl.nn.families.base import Architecture, Experts, Family


class Olmoe(Family):
    model_type = "olmoe"
    tiny_models = {"tiny-olmoe": {"intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 3}}

    def unsupported_settings(self, hf_config: Any) -> Iterator[str]:
        yield from super().unsupported_settings(hf_config)
        if hf_config.clip_qkv is not None:
            yield "clip_qkv set, which is not supported"

    def architecture(self, hf_config: Any) -> Architecture:
        experts = Experts(hf_config.num_experts, hf_config.num_experts_per_tok, hf_config.norm_topk_prob)
        return replace(super().architecture(hf_config), qk_norm="all heads", experts=experts)

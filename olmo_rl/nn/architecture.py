"""A Hugging Face config as OLMo-core's `TransformerConfig`, and the two libraries' names for a parameter."""

from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.nn.attention import AttentionBackendName, AttentionConfig, SlidingWindowAttentionConfig
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormConfig, LayerNormType
from olmo_core.nn.lm_head import LMHeadConfig
from olmo_core.nn.rope import RoPEConfig, RoPEScalingConfig
from olmo_core.nn.transformer import TransformerBlockConfig, TransformerBlockType, TransformerConfig

from olmo_rl.nn.families import FAMILIES

_MODULES = {
    "embeddings": "model.embed_tokens",
    "lm_head.norm": "model.norm",
    "lm_head.w_out": "lm_head",
    "lm_head.score": "score",
}
_BLOCK_MODULES = {
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_NORMS_BEFORE = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_NORMS_AFTER = {"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}


def hf_name(name: str, hf_config: Any) -> str:
    """The Hugging Face name of an OLMo-core parameter. The tensors themselves are the same in both."""
    module, _, kind = name.rpartition(".")
    if module in _MODULES:
        return f"{_MODULES[module]}.{kind}"
    _, layer, module = module.split(".", 2)
    modules = _BLOCK_MODULES | (_NORMS_AFTER if FAMILIES[hf_config.model_type].norms_outputs else _NORMS_BEFORE)
    return f"model.layers.{layer}.{modules[module]}.{kind}"


def transformer_config(
    hf_config: Any, *, backend: AttentionBackendName = AttentionBackendName.torch, fused_norm: bool = False
) -> TransformerConfig:
    """The same architecture, but for Qwen2's output projection, which has a bias here that the builder removes."""
    family = FAMILIES[hf_config.model_type]
    # The two plain norms differ only in whether they round to bfloat16 before or after their weight.
    plain = LayerNormType.rms if family.norms_outputs else LayerNormType.qwen_rms
    norm = LayerNormConfig(
        name=LayerNormType.fused_rms if fused_norm else plain, eps=hf_config.rms_norm_eps, bias=False
    )

    def block(layer_type: str) -> TransformerBlockConfig:
        attention = AttentionConfig(
            n_heads=hf_config.num_attention_heads,
            n_kv_heads=hf_config.num_key_value_heads,
            head_dim=getattr(hf_config, "head_dim", None),
            bias=family.qkv_bias or hf_config.attention_bias,
            rope=_rope_config(hf_config, layer_type),
            qk_norm=norm if family.qk_norm else None,
            use_head_qk_norm=family.qk_norm == "each head",
            backend=backend,
        )
        if layer_type == "sliding_attention":
            attention.sliding_window = SlidingWindowAttentionConfig([hf_config.sliding_window], False, False)
        return TransformerBlockConfig(
            name=TransformerBlockType.reordered_norm if family.norms_outputs else TransformerBlockType.default,
            sequence_mixer=attention,
            feed_forward=FeedForwardConfig(hf_config.intermediate_size, bias=getattr(hf_config, "mlp_bias", False)),
            layer_norm=norm,
        )

    layer_types = getattr(hf_config, "layer_types", None) or ["full_attention"] * hf_config.num_hidden_layers
    return TransformerConfig(
        d_model=hf_config.hidden_size,
        vocab_size=hf_config.vocab_size,
        n_layers=hf_config.num_hidden_layers,
        block={layer_type: block(layer_type) for layer_type in dict.fromkeys(layer_types)},
        block_pattern=list(layer_types),
        lm_head=LMHeadConfig(layer_norm=norm, bias=False),
        tie_word_embeddings=hf_config.tie_word_embeddings,
    )


@dataclass
class _GivenFrequencies(RoPEScalingConfig):
    """RoPE scaling as transformers computes it: OLMo-core's own classes lack some of YaRN's options."""

    frequencies: list[float]
    attention_factor: float
    parameters: dict[str, Any]

    def compute_scaled_inv_freq(self, theta: int, dim: int, device: torch.device) -> tuple[torch.Tensor, float]:
        return torch.tensor(self.frequencies, device=device), self.attention_factor

    def to_hf_config(self) -> dict:
        return self.parameters


def _rope_config(hf_config: Any, layer_type: str) -> RoPEConfig:
    parameters = hf_config.rope_parameters.get(layer_type, hf_config.rope_parameters)
    rope = RoPEConfig(theta=parameters["rope_theta"], full_precision=True)
    if parameters["rope_type"] != "default":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        by_layer = layer_type if layer_type in hf_config.rope_parameters else None
        frequencies, factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](hf_config, layer_type=by_layer)
        rope.scaling = _GivenFrequencies(frequencies.tolist(), factor, parameters)
    return rope

"""A family's `Architecture` as OLMo-core's `TransformerConfig`, and the two libraries' names for a parameter."""

from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.nn.attention import SlidingWindowAttentionConfig
from olmo_core.nn.feed_forward import ActivationFunction, FeedForwardConfig
from olmo_core.nn.rope import RoPEConfig, RoPEScalingConfig
from olmo_core.nn.transformer import TransformerBlockConfig, TransformerBlockType, TransformerConfig

from olmo_rl.nn.attention import PackedAttentionConfig
from olmo_rl.nn.expert_block import ExpertBlockConfig, MixtureConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.families.base import Architecture, BlockNorms
from olmo_rl.nn.feed_forward import LeanFeedForwardConfig
from olmo_rl.nn.heads import LogprobHeadConfig
from olmo_rl.nn.norms import NormConfig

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
    "feed_forward.router": "mlp.gate",
    "feed_forward.gates": "mlp.experts.*.gate_proj",
    "feed_forward.downs": "mlp.experts.*.down_proj",
    "feed_forward.ups": "mlp.experts.*.up_proj",
}


def hf_name(name: str, hf_config: Any) -> str:
    """The Hugging Face name of an OLMo-core parameter. The tensors themselves are the same in both.

    A `*` in it stands for every expert's number: the parameter is their tensors, one below the other.
    """
    module, _, kind = name.rpartition(".")
    if module in _MODULES:
        return f"{_MODULES[module]}.{kind}"
    _, layer, module = module.split(".", 2)
    norms = architecture_of(hf_config).norms
    # OLMo-core says "post" only where a block has both.
    modules = _BLOCK_MODULES | {
        "attention_norm": norms.before_attention or norms.after_attention,
        "feed_forward_norm": norms.before_mlp or norms.after_mlp,
        "post_attention_norm": norms.after_attention,
        "post_feed_forward_norm": norms.after_mlp,
    }
    return f"model.layers.{layer}.{modules[module]}.{kind}"


def hf_parts(name: str, hf_config: Any) -> list[str]:
    """The Hugging Face names of the equal parts that a parameter's rows divide into. Most have one."""
    key, experts = hf_name(name, hf_config), architecture_of(hf_config).experts
    if experts is None or "*" not in key:
        return [key]
    return [key.replace("*", str(expert)) for expert in range(experts.count)]


def transformer_config(hf_config: Any, *, fused_norm: bool = False, lean: bool = False) -> TransformerConfig:
    """The same architecture, made of the modules that can run a pack."""
    model = architecture_of(hf_config)
    norm = NormConfig(eps=model.norm_eps, bias=False, style=model.norm_style, fused=fused_norm)
    block = TransformerBlockConfig if model.experts is None else ExpertBlockConfig
    blocks = {}
    for layer_type in dict.fromkeys(model.layer_types):
        blocks[layer_type] = block(
            name=_block_type(model.norms),
            sequence_mixer=_attention_config(model, layer_type, norm),
            feed_forward=_feed_forward_config(model, lean),
            layer_norm=norm,
        )
    return TransformerConfig(
        d_model=model.width,
        vocab_size=model.vocab_size,
        n_layers=len(model.layer_types),
        block=blocks,
        block_pattern=list(model.layer_types),
        lm_head=LogprobHeadConfig(layer_norm=norm, bias=False),
        embed_scale=model.embedding_scale,
        tie_word_embeddings=model.tied,
    )


def _block_type(norms: BlockNorms) -> TransformerBlockType:
    if norms.before_attention and norms.after_attention:
        return TransformerBlockType.peri_norm
    return TransformerBlockType.default if norms.before_attention else TransformerBlockType.reordered_norm


def _feed_forward_config(model: Architecture, lean: bool) -> FeedForwardConfig:
    if model.experts is not None:
        return MixtureConfig(model.mlp_width, bias=False, experts=model.experts)
    config = LeanFeedForwardConfig if lean else FeedForwardConfig
    return config(model.mlp_width, bias=model.mlp_bias, activation=ActivationFunction(model.activation))


def _attention_config(model: Architecture, layer_type: str, norm: NormConfig) -> PackedAttentionConfig:
    attention = PackedAttentionConfig(
        n_heads=model.heads,
        n_kv_heads=model.key_heads,
        head_dim=model.head_size,
        bias=model.qkv_bias,
        output_bias=model.output_bias,
        scale=model.attention_scale,
        rope=_rope_config(model, layer_type),
        qk_norm=norm if model.qk_norm else None,
        use_head_qk_norm=model.qk_norm == "each head",
    )
    if (window := model.window(layer_type)) is not None:
        attention.sliding_window = SlidingWindowAttentionConfig([window], False, False)
    return attention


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


def _rope_config(model: Architecture, layer_type: str) -> RoPEConfig:
    parameters = model.rope_parameters(layer_type)
    rope = RoPEConfig(theta=parameters["rope_theta"], full_precision=True)
    if parameters["rope_type"] != "default":
        frequencies, factor = model.rope_frequencies(layer_type)
        rope.scaling = _GivenFrequencies(frequencies.tolist(), factor, parameters)
    return rope

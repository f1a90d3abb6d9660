"""OLMo-core's `TransformerConfig` as the config of one of our model families.

Every field is carried over, or is known not to change the logits, or must be at its default. So a feature that we
would ignore is refused, and so is one that a later OLMo-core adds.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from olmo_core.distributed.checkpoint import RemoteFileSystemWriter
from olmo_core.nn.attention import AttentionBackendName, AttentionConfig
from olmo_core.nn.rope import ABFRoPEScalingConfig, RoPEConfig
from olmo_core.nn.transformer import TransformerBlockConfig, TransformerConfig

from olmo_rl.errors import UsageError
from olmo_rl.nn.families import architecture_of, read_hf_config
from olmo_rl.nn.families.base import FULL, SLIDING

_MODEL_FIELDS = (
    *("d_model", "vocab_size", "n_layers", "block", "block_pattern", "block_overrides", "lm_head"),
    *("tie_word_embeddings", "dtype", "init_method", "init_seed", "init_std", "embedding_init_std"),
)
_ATTENTION_FIELDS = (
    *("n_heads", "n_kv_heads", "head_dim", "bias", "rope", "qk_norm", "use_head_qk_norm", "sliding_window"),
    *("dtype", "backend", "use_flash", "use_recompute_qkv_prep"),
)
_RMS_NORMS = ("rms", "qwen_rms", "fused_rms", "cute_rms")
_FAMILIES = {
    # By block type and norm of queries and keys: the family's model_type and class, without and with sliding windows.
    ("default", None): (("llama", "Llama"), ("mistral", "Mistral")),
    ("default", "each head"): (("qwen3", "Qwen3"), ("qwen3", "Qwen3")),
    ("reordered_norm", "all heads"): (("olmo2", "Olmo2"), ("olmo3", "Olmo3")),
}


class _Unsupported(Exception):
    """Its message completes "The model has ..."."""


def read_transformer_config(data: dict[str, Any], name: str) -> TransformerConfig:
    """Only OLMo-core's own classes are imported: a subclass computes what we cannot know, and may be anyone's code."""
    for class_name in re.findall(r'"_CLASS_": "([^"]*)"', json.dumps(data)):
        if not re.fullmatch(r"olmo_core\.nn\.[\w.]+Config", class_name):
            raise UsageError(f"The model in {name} uses the class {class_name}, and only OLMo-core's are supported.")
    try:
        return TransformerConfig.from_dict(data)
    except Exception as error:  # Its decoder and each config's checks raise their own kinds.
        raise UsageError(f"The model in {name} is not a valid TransformerConfig: {error}") from error


def hf_config_of(config: TransformerConfig, name: str, context: int) -> Any:
    """The transformers config under which the same weights give the same logits."""
    try:
        hf_config = read_hf_config(_hf_fields(config) | {"max_position_embeddings": context}, name)
        _check_same(config, hf_config)
    except _Unsupported as feature:
        raise UsageError(
            f"The model in {name} has {feature}, which olmo-rl's learner and engines cannot compute. "
            "They take the layouts of OLMo 2 and 3, Llama, Mistral and Qwen3."
        ) from None
    return hf_config


def save_fresh_weights(config: TransformerConfig, folder: Path) -> None:
    """Those that OLMo-core's own training would start from, by the config's `init_seed`."""
    config = copy.deepcopy(config)
    for block in config.resolved_block_configs:
        attention: Any = block.sequence_mixer
        attention.backend, attention.use_flash = AttentionBackendName.torch, None
    model = config.build(init_device="meta")
    model.init_weights(device=torch.device("cpu"))
    dcp.save({"model": model.state_dict()}, storage_writer=RemoteFileSystemWriter(folder), no_dist=True)


def _hf_fields(config: TransformerConfig) -> dict[str, Any]:
    _only(config, _MODEL_FIELDS, "")
    _only(config.lm_head, ("layer_norm", "bias", "dtype", "loss_implementation"), "lm_head.")
    if config.lm_head.bias is not False:
        raise _Unsupported("a bias in its lm_head")
    blocks = config.resolved_block_configs
    fields, *others = (_block_fields(block, config.d_model) for block in blocks)
    for other in others:
        for key in fields:
            if other[key] != fields[key]:
                raise _Unsupported(f"blocks that differ in {key}")
    if _norm_eps(config.lm_head.layer_norm, "lm_head.layer_norm") != fields["rms_norm_eps"]:
        raise _Unsupported("norms that differ in eps")

    windows = [_window(block, index, len(blocks)) for index, block in enumerate(blocks)]
    layer_types = [FULL if window is None else SLIDING for window in windows]
    sizes = {window for window in windows if window is not None}
    if len(sizes) > 1:
        raise _Unsupported("sliding windows of several sizes")
    kind = (fields.pop("block"), fields.pop("qk_norm"))
    if kind not in _FAMILIES:
        norm = f"a norm of queries and keys over {kind[1]}" if kind[1] else "no norm of queries and keys"
        raise _Unsupported(f"blocks of the type '{kind[0]}' with {norm}")
    model_type, class_prefix = _FAMILIES[kind][bool(sizes)]
    if sizes:
        fields |= {"layer_types": layer_types, "sliding_window": min(sizes), "use_sliding_window": True}

    ropes = {layer: _rope_parameters(_attention(block).rope) for layer, block in zip(layer_types, blocks, strict=True)}
    rope = ropes.get(FULL) or ropes[SLIDING]
    return fields | {
        "model_type": model_type,
        "architectures": [f"{class_prefix}ForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layers,
        "tie_word_embeddings": config.tie_word_embeddings,
        "rope_parameters": {FULL: rope, SLIDING: ropes[SLIDING]} if model_type == "olmo3" else rope,
        "dtype": "float32",
    }


def _block_fields(block: TransformerBlockConfig, width: int) -> dict[str, Any]:
    """What must be the same in every block."""
    _only(block, ("name", "sequence_mixer", "layer_norm", "feed_forward"), "block.")
    attention, feed_forward = _attention(block), block.feed_forward
    if feed_forward is None:
        raise _Unsupported("a block with no feed_forward")
    _only(attention, _ATTENTION_FIELDS, "attention.")
    _only(feed_forward, ("hidden_size", "bias", "dtype"), "feed_forward.")
    eps = _norm_eps(block.layer_norm, "block.layer_norm")
    qk_norm = None
    if attention.qk_norm is not None:
        qk_norm = "each head" if attention.use_head_qk_norm else "all heads"
        if _norm_eps(attention.qk_norm, "attention.qk_norm") != eps:
            raise _Unsupported("norms that differ in eps")
    return {
        "block": str(block.name),
        "qk_norm": qk_norm,
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": attention.head_dim or width // attention.n_heads,
        "intermediate_size": feed_forward.hidden_size,
        "rms_norm_eps": eps,
        # In OLMo-core, a bias that is not set is there.
        "attention_bias": attention.bias is not False,
        "mlp_bias": feed_forward.bias is not False,
    }


def _attention(block: TransformerBlockConfig) -> AttentionConfig:
    if type(block.sequence_mixer) is not AttentionConfig:
        raise _Unsupported(f"a {type(block.sequence_mixer).__name__} in place of attention")
    return block.sequence_mixer


def _window(block: TransformerBlockConfig, index: int, layers: int) -> int | None:
    attention = _attention(block)
    if attention.sliding_window is not None and attention.sliding_window.should_use_swa(index, layers):
        return attention.sliding_window.get_window_size(index, layers)
    if attention.rope is not None and attention.rope.no_global_rope:
        raise _Unsupported("layers with no RoPE (rope.no_global_rope)")
    return None


def _norm_eps(norm: Any, where: str) -> float:
    if norm is None or norm.name not in _RMS_NORMS or norm.bias is not False or norm.elementwise_affine is False:
        raise _Unsupported(f"a {where} that is not an RMS norm with a weight and no bias")
    _only(norm, ("name", "eps", "bias", "elementwise_affine", "full_precision", "dtype"), f"{where}.")
    return 1e-5 if norm.eps is None else norm.eps


def _rope_parameters(rope: RoPEConfig | None) -> dict[str, Any]:
    if rope is None:
        raise _Unsupported("layers with no RoPE")
    _only(rope, ("theta", "scaling", "full_precision", "no_global_rope"), "rope.")
    if rope.scaling is None:
        return {"rope_type": "default", "rope_theta": float(rope.theta)}
    if isinstance(rope.scaling, ABFRoPEScalingConfig):
        return {"rope_type": "default", "rope_theta": float(rope.scaling.new_theta)}
    return rope.scaling.to_hf_config() | {"rope_theta": float(rope.theta)}


def _check_same(config: TransformerConfig, hf_config: Any) -> None:
    """A family takes no notice of a key that it lacks, and transformers computes some RoPE scalings differently."""
    model = architecture_of(hf_config)
    for block, layer_type in zip(config.resolved_block_configs, model.layer_types, strict=True):
        fields = _block_fields(block, config.d_model)
        if (model.qkv_bias, model.mlp_bias) != (fields["attention_bias"], fields["mlp_bias"]):
            raise _Unsupported("biases in its blocks")
        rope: Any = _attention(block).rope
        expected = 1 / rope.theta ** (torch.arange(0, model.head_size, 2) / model.head_size), 1.0
        if rope.scaling is not None:
            expected = rope.scaling.compute_scaled_inv_freq(rope.theta, model.head_size, torch.device("cpu"))
        frequencies, factor = model.rope_frequencies(layer_type)
        if not torch.allclose(frequencies, expected[0], rtol=1e-5, atol=0) or abs(factor - expected[1]) > 1e-6:
            raise _Unsupported(f"the RoPE settings {rope} in some {layer_type} layer")


def _only(config: Any, known: Collection[str], prefix: str) -> None:
    """Refuses any other field that is not at its default. One that is unset by default may also be off."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name in known or value == field.default:
            continue
        neutral = 1 if field.name.endswith(("_alpha", "_scale")) else 0
        if field.default is not None or value not in (neutral, []):
            raise _Unsupported(f"{prefix}{field.name}={value!s:.80}")

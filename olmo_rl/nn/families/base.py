"""What a family's file says of its models. It imports no OLMo-core, since an engine's process reads it too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The other kinds change with a sequence's length, so a shared prefix or a cache would not hold."""
FULL, SLIDING = "full_attention", "sliding_attention"
GROUPED_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
"""For tiny models: fewer key heads than query heads, which are together wider than the model."""

NormStyle = Literal["round_first", "scale_first", "one_plus_weight"]
"""Whether an RMS norm rounds to the compute precision before it applies its weight or after; or, after, 1 + weight."""


class BlockNorms(NamedTuple):
    """Where a block has a norm, and that norm's Hugging Face name."""

    before_attention: str | None = None
    after_attention: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None


@dataclass(frozen=True)
class Experts:
    """Of each layer of a mixture of experts."""

    count: int
    per_token: int
    weights_sum_to_one: bool
    """The chosen experts' probabilities are divided by their sum."""


@dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and quirks. The defaults are Llama's.

    >>> architecture_of(load_hf_config("tiny")).shapes()["model.norm.weight"]
    (64,)
    """

    hf_config: Any
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    layer_types: tuple[str, ...]
    norm_eps: float
    tied: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    norms: BlockNorms = BlockNorms(before_attention="input_layernorm", before_mlp="post_attention_layernorm")
    norm_style: NormStyle = "round_first"
    qk_norm: Literal["each head", "all heads"] | None = None
    embedding_scale: float | None = None
    experts: Experts | None = None
    """With them, `mlp_width` is one expert's."""

    def window(self, layer_type: str) -> int | None:
        """How many tokens a query sees, its own included. None is all of them."""
        return self.hf_config.sliding_window if layer_type == SLIDING else None

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        return self.hf_config.rope_parameters.get(layer_type, self.hf_config.rope_parameters)

    def rope_frequencies(self, layer_type: str) -> tuple["Tensor", float]:
        """The angle by which a position turns each pair of features, and the factor that scales the result."""
        import torch
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = self.rope_parameters(layer_type)
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, self.head_size, 2, dtype=torch.float32) / self.head_size
            return 1.0 / rope["rope_theta"] ** exponents, 1.0
        own_settings = layer_type in self.hf_config.rope_parameters
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf_config, layer_type=layer_type if own_settings else None)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, under its Hugging Face name."""
        shapes = {"model.embed_tokens.weight": (self.vocab_size, self.width), "model.norm.weight": (self.width,)}
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab_size, self.width)
        block = self._block_shapes()
        for index in range(len(self.layer_types)):
            for name, shape in block.items():
                shapes[f"model.layers.{index}.{name}"] = shape
        return shapes

    def _block_shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        projections = [
            ("self_attn.q_proj", (queries, self.width), self.qkv_bias),
            ("self_attn.k_proj", (keys, self.width), self.qkv_bias),
            ("self_attn.v_proj", (keys, self.width), self.qkv_bias),
            ("self_attn.o_proj", (self.width, queries), self.output_bias),
        ]
        mlps = ["mlp"]
        if self.experts is not None:
            projections.append(("mlp.gate", (self.experts.count, self.width), False))
            mlps = [f"mlp.experts.{expert}" for expert in range(self.experts.count)]
        for mlp in mlps:
            projections.append((f"{mlp}.gate_proj", (self.mlp_width, self.width), self.mlp_bias))
            projections.append((f"{mlp}.up_proj", (self.mlp_width, self.width), self.mlp_bias))
            projections.append((f"{mlp}.down_proj", (self.width, self.mlp_width), self.mlp_bias))
        shapes: dict[str, tuple[int, ...]] = {}
        for name, shape, has_bias in projections:
            shapes[f"{name}.weight"] = shape
            if has_bias:
                shapes[f"{name}.bias"] = shape[:1]
        for name in filter(None, self.norms):
            shapes[f"{name}.weight"] = (self.width,)
        if self.qk_norm == "each head":
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_size,)
        elif self.qk_norm == "all heads":
            shapes["self_attn.q_norm.weight"], shapes["self_attn.k_norm.weight"] = (queries,), (keys,)
        return shapes


class Family:
    """The models of one `model_type`. A subclass says how they differ from what is read here, which is Llama.

    To add a family, write its file, list it in `FAMILIES`, and give it a tiny model: the parity tests take those.
    """

    model_type: ClassVar[str]
    tiny_models: ClassVar[dict[str, dict[str, Any]]]
    """By name: the config fields in which each built-in random model differs from the common shape."""
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")
    """The config field that names the activation, and the one value that is supported."""

    def mend_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrites whatever in a config.json transformers would misread."""
        return fields

    def unsupported_settings(self, hf_config: Any) -> Iterator[str]:
        """Each completes the sentence "The model has ..."."""
        field, supported = self.activation
        if getattr(hf_config, field) != supported:
            yield f"{field} '{getattr(hf_config, field)}'; only '{supported}' is supported"
        for layer_type in dict.fromkeys(self.layer_types(hf_config)):
            if layer_type not in (FULL, SLIDING):
                yield f"layers of the type '{layer_type}'; only {FULL} and {SLIDING} are supported"
            rope = hf_config.rope_parameters.get(layer_type, hf_config.rope_parameters)
            if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
                yield f"the RoPE settings {rope}. Supported: {', '.join(ROPE_TYPES)}"

    def layer_types(self, hf_config: Any) -> list[str]:
        return getattr(hf_config, "layer_types", None) or [FULL] * hf_config.num_hidden_layers

    def architecture(self, hf_config: Any) -> Architecture:
        head_size = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
        attention_bias = getattr(hf_config, "attention_bias", False)
        return Architecture(
            hf_config,
            vocab_size=hf_config.vocab_size,
            width=hf_config.hidden_size,
            mlp_width=hf_config.intermediate_size,
            heads=hf_config.num_attention_heads,
            key_heads=hf_config.num_key_value_heads,
            head_size=head_size,
            layer_types=tuple(self.layer_types(hf_config)),
            norm_eps=hf_config.rms_norm_eps,
            tied=hf_config.tie_word_embeddings,
            attention_scale=head_size**-0.5,
            qkv_bias=attention_bias,
            output_bias=attention_bias,
        )

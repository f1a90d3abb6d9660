"""Which model to train, and whether through adapters."""

import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_at_most, check_field_types
from olmo_rl.nn.hub import RANDOM_WEIGHTS, hub_name, load_hf_config, model_source
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class LoraConfig(Config):
    """Low-rank adapters. The model's own weights stay frozen.

    ModelConfig("Qwen/Qwen3-4B", lora=LoraConfig(rank=16))
    """

    rank: int = 32
    """The rank of each adapter."""
    alpha: float = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    attention: bool = True
    """Adapt the query, key, value and output projections."""
    mlp: bool = True
    """Adapt the three feed-forward projections."""
    unembedding: bool = True
    """Adapt the output head. A tied embedding is left as it is, so engines and merged exports get an untied head."""

    def validate(self) -> None:
        if self.rank < 1:
            raise UsageError(f"lora.rank must be at least 1, not {self.rank}.")
        check_at_most(self, "lora.", rank=2**14)
        if not 0 < self.alpha < math.inf:
            raise UsageError(f"lora.alpha must be a positive number, not {self.alpha}.")
        if not (self.attention or self.mlp or self.unembedding):
            raise UsageError("LoRA has nothing to train: turn on lora.attention, lora.mlp or lora.unembedding.")


@dataclass
class ModelConfig(Config):
    """A Hugging Face model or an OLMo-core checkpoint, loaded into OLMo-core's `Transformer`.

    ModelConfig("Qwen/Qwen3-4B", lora=LoraConfig(rank=16))
    ModelConfig("pretrain/step10000")
    ModelConfig(TransformerConfig.olmo2_30M(vocab_size=100352), tokenizer="allenai/dolma2-tokenizer")
    """

    name: str = field(metadata=holds(PathKind.MODEL, builtin=("tiny", *TINY_MODELS)))
    """A hub name, a model folder, a checkpoint, a run, an OLMo-core preset such as `qwen3_4B`, or a built-in random
    model such as `tiny`. From Python, a `TransformerConfig` stands for that model with fresh weights."""
    lora: LoraConfig | None = None
    """Train adapters instead of the whole model."""
    revision: str | None = None
    """A hub model's branch, tag or commit. A run records the commit that it got, and resumes with that."""
    float32_head: bool = False
    """The learner and the engines leave logits in float32, which narrows the gap between their log-probs."""
    routing_replay: bool = False
    """For a mixture of experts: train each sampled token through the experts that the engine chose for it."""

    transformer: dict[str, Any] | None = None
    """The `TransformerConfig` of an OLMo-core checkpoint, in place of that in its `config.json`."""
    tokenizer: str | None = field(default=None, metadata=holds(PathKind.FILE, builtin=("tiny",)))
    """The tokenizer of an OLMo-core checkpoint or a `TransformerConfig`: a hub name or a folder. By default, the
    checkpoint's own."""

    def __post_init__(self) -> None:
        if _is_transformer_config(self.name):
            self.name, self.transformer = RANDOM_WEIGHTS, self.name  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transformer" and _is_transformer_config(value):
            # As data, it is stored like any other setting. `as_config_dict` would drop each None.
            value = json.loads(json.dumps(value.as_dict(include_class_name=True, json_safe=True)))
        super().__setattr__(name, os.fspath(value) if isinstance(value, os.PathLike) else value)

    @property
    def source(self) -> str:
        """One name for the model, as `load_tokenizer` and the other loaders take it."""
        return model_source(self.name, self.revision, self.transformer, self.tokenizer)

    def validate(self) -> None:
        check_field_types(self, "model")
        if not self.name.strip():
            raise UsageError("model.name is empty: give a hub name, a folder, or 'tiny'.")
        if self.revision is not None and not (self.revision.strip() and hub_name(self.name)):
            raise UsageError(f"model.revision is '{self.revision}', but only a hub model has one. Remove it.")
        if hub_name(self.name) and (self.transformer is not None or self.tokenizer is not None):
            raise UsageError("model.transformer and model.tokenizer are for an OLMo-core checkpoint. Remove them.")
        if self.lora is not None:
            self.lora.validate()

    def engine_config(self) -> Any:
        """The transformers config that `Learner.weights()` fits. It loads no weights."""
        hf_config = load_hf_config(self.source)
        if self.lora is not None and self.lora.unembedding:
            hf_config.tie_word_embeddings = False
        if self.float32_head:
            hf_config.head_dtype = "float32"  # vLLM's own field, which the embedded engine reads too.
        elif hasattr(hf_config, "head_dtype"):
            del hf_config.head_dtype  # An earlier run's export has it, but the learner follows only this run's setting.
        if self.routing_replay:
            hf_config.return_routes = True
        return hf_config


def as_model_config(model: Any) -> Any:
    """Lets a `TransformerConfig` stand wherever a `ModelConfig` does."""
    return ModelConfig(model) if _is_transformer_config(model) else model


def _is_transformer_config(value: Any) -> bool:
    return isinstance(value, Config) and hasattr(value, "resolved_block_configs")

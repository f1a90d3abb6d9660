"""Which model to train, and whether through adapters."""

import math
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.nn.hub import hub_name, load_hf_config
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.store.hub import split_revision
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class LoraConfig(Config):
    """Low-rank adapters. The model's own weights stay frozen."""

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
        if not 0 < self.alpha < math.inf:
            raise UsageError(f"lora.alpha must be a positive number, not {self.alpha}.")
        if not (self.attention or self.mlp or self.unembedding):
            raise UsageError("LoRA has nothing to train: turn on lora.attention, lora.mlp or lora.unembedding.")


@dataclass
class ModelConfig(Config):
    """A Hugging Face model, loaded into OLMo-core's `Transformer`."""

    name: str = field(metadata=holds(PathKind.MODEL, builtin=("tiny", *TINY_MODELS)))
    """A hub name, a folder, an OLMo-core preset such as `qwen3_4B`, or a built-in random model such as `tiny`."""
    lora: LoraConfig | None = None
    """Train adapters instead of the whole model."""
    revision: str | None = None
    """A hub model's branch, tag or commit. A run records the commit that it got, and resumes with that."""
    float32_head: bool = False
    """The learner and the engines leave logits in float32, which narrows the gap between their log-probs."""

    @property
    def source(self) -> str:
        """The name with its revision, as `load_tokenizer` and the other loaders take it."""
        if self.revision is None:
            return self.name
        return f"{split_revision(self.name)[0]}@{self.revision}"

    def validate(self) -> None:
        check_field_types(self, "model")
        if not self.name.strip():
            raise UsageError("model.name is empty: give a hub name, a folder, or 'tiny'.")
        if self.revision is not None and not (self.revision.strip() and hub_name(self.name)):
            raise UsageError(f"model.revision is '{self.revision}', but only a hub model has one. Remove it.")
        if self.lora is not None:
            self.lora.validate()

    def engine_config(self) -> Any:
        """The transformers config that `Learner.weights()` fits. It loads no weights."""
        hf_config = load_hf_config(self.source)
        if self.lora is not None and self.lora.unembedding:
            hf_config.tie_word_embeddings = False
        if self.float32_head:
            hf_config.head_dtype = "float32"  # vLLM's own field, which the embedded engine reads too.
        return hf_config

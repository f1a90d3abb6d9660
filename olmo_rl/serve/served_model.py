"""What clients may know of the one base model, and the names under which they may ask for it."""

import os
from dataclasses import dataclass
from typing import Self

from olmo_rl.errors import UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.hub import context_length, hub_name, load_hf_config, model_folder, stop_tokens


@dataclass(frozen=True)
class ServedModel:
    name: str
    other_names: tuple[str, ...]
    tokenizer: str
    """Clients load it themselves, with transformers."""
    vocab_size: int
    context: int
    stop_tokens: tuple[int, ...]
    has_experts: bool

    @classmethod
    def describe(cls, model: ModelConfig, context: int | None) -> Self:
        """It loads no weights."""
        hf_config = load_hf_config(model.source)
        if context is not None and context > context_length(hf_config):
            raise UsageError(f"limits.context is above the {context_length(hf_config):,} tokens of '{model.name}'.")
        tokenizer = hub_name(model.source) or _for_the_sdk(str(model_folder(model.source, weights=False).resolve()))
        typed = os.path.expanduser(model.name)
        # A sampling client loads its tokenizer by the model's name, so that must be one that it can load.
        name = tokenizer if hub_name(model.source) or os.path.isdir(typed) else model.name
        return cls(
            name=name,
            other_names=(model.name, tokenizer, *([os.path.abspath(typed)] if os.path.isdir(typed) else [])),
            tokenizer=tokenizer,
            vocab_size=hf_config.vocab_size,
            context=context or context_length(hf_config),
            stop_tokens=stop_tokens(model.source),
            has_experts=architecture_of(hf_config).experts is not None,
        )

    def require(self, name: str) -> None:
        if name.rstrip("/").lower() not in (known.rstrip("/").lower() for known in self.other_names):
            raise UsageError(f"This server has the one base model '{self.name}', and not '{name}'.")


def _for_the_sdk(folder: str) -> str:
    """It would read a path with exactly two slashes as owner/model/variant."""
    return f"{folder}/." if folder.count("/") == 2 else folder

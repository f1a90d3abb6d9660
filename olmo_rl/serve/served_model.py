"""What clients may know of the one base model, and the names under which they may ask for it."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch

from olmo_rl.engines.embedded.engine import affordable_tokens
from olmo_rl.engines.settings import EngineSettings
from olmo_rl.errors import UsageError
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.hub import context_length, hub_name, load_hf_config, model_folder, stop_tokens
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.serve.config import ServeConfig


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
    def describe(cls, config: ServeConfig) -> Self:
        """It loads no weights."""
        model, context = config.model, config.limits.context
        hf_config = load_hf_config(model.source)
        longest = _longest_sequence(hf_config, config.engine)
        if context is not None and context > longest:
            raise UsageError(f"limits.context is above the {longest:,} tokens that '{model.name}' can take here.")
        tokenizer = hub_name(model.source) or _for_the_sdk(str(model_folder(model.source, weights=False).resolve()))
        typed = os.path.expanduser(model.name)
        # A sampling client loads its tokenizer by this name, so a folder's is absolute.
        name = tokenizer if hub_name(model.source) or os.path.isdir(typed) else model.name
        return cls(
            name=name,
            other_names=(model.name, tokenizer, *([os.path.abspath(typed)] if os.path.isdir(typed) else [])),
            tokenizer=tokenizer,
            vocab_size=hf_config.vocab_size,
            context=context or longest,
            stop_tokens=stop_tokens(model.source),
            has_experts=architecture_of(hf_config).experts is not None,
        )

    def require(self, name: str) -> None:
        if name.rstrip("/").lower() not in (known.rstrip("/").lower() for known in self.other_names):
            raise UsageError(f"This server has the one base model '{self.name}', and not '{name}'.")


def _longest_sequence(hf_config: Any, engine: EngineSettings) -> int:
    if engine.kind != "torch":
        return context_length(hf_config)  # vLLM refuses to start with less room, and says so.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return min(context_length(hf_config), affordable_tokens(hf_config, compute_dtype(engine.precision), device))


def _for_the_sdk(folder: str) -> str:
    """It would read a path with exactly two slashes as owner/model/variant."""
    return f"{folder}/." if folder.count("/") == 2 else folder

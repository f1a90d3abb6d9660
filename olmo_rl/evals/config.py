"""What a run evaluates on, and how often."""

import dataclasses
import logging
import math
import re
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.data.config import PromptDatasetConfig, SourceConfig, as_source
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.data.sources import benchmark_of
from olmo_rl.engines.protocol import Sampling
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_at_most, check_field_types
from olmo_rl.store.path_fields import PathKind, holds

log = logging.getLogger(__name__)

MAX_SAMPLES = 2**16


@dataclass
class EvalConfig(Config):
    """Evaluation during training: at step 0, every so many steps, and at the end.

    config.eval = EvalConfig({"aime": "aime2025"}, every=100, samples=32)
    """

    sets: dict[str, str | SourceConfig] = field(default_factory=dict, metadata=holds(PathKind.DATA))
    """The benchmarks, by the names that their metrics and folders get. With none, nothing is evaluated."""
    every: int = 100
    """Steps between evaluations."""
    samples: int = 1
    """Completions for each problem."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    """Draws only from the likeliest tokens that make up this much probability."""
    max_tokens: int | None = None
    """The longest completion. By default, as in training."""
    verifier: str | list[str] | None = None
    """The verifier, or several, of every set that sets none itself, in place of what the rows name."""

    def validate(self) -> None:
        check_field_types(self, "eval")
        for name, source in self.sets.items():
            if not re.fullmatch(r"\w[\w.-]*", str(name)):
                raise UsageError(
                    f"The evaluation set {name!r} names a folder: use only letters, digits, '_', '.', '-'."
                )
            as_source(source).validate()
        for name in ("every", "samples", "max_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"The evaluation's {name} must be at least 1, not {value}.")
        check_at_most(self, "The evaluation's ", samples=MAX_SAMPLES, max_tokens=2**21)
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"The evaluation's temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"The evaluation's top_p must be above 0 and at most 1, not {self.top_p}.")

    def build(self, data: PromptDatasetConfig, tokenizer: Any) -> dict[str, PromptDataset]:
        """The sets, with the template, system prompt and prompt limit of the training data."""
        self.validate()
        return {
            str(name): data.replace(sources=[source], verifier=self.verifier).build(tokenizer, evaluation=True)
            for name, source in self.sets.items()
        }

    def sampling(self, training: Sampling) -> Sampling:
        """How to sample: it ends a completion as training does."""
        max_tokens = self.max_tokens or training.max_tokens
        return dataclasses.replace(training, max_tokens=max_tokens, temperature=self.temperature, top_p=self.top_p)


def warn_of_the_default_verifier(config: EvalConfig, training: PromptDataset, sets: dict[str, PromptDataset]) -> None:
    """`dataset.verifier` is easily taken to grade the sets too, which then score 0 however much is learned."""
    if config.verifier or "math" in training.verifiers:
        return
    for name, given in config.sets.items():
        source = as_source(given)
        if not source.verifier and not benchmark_of(source.path) and sets[str(name)].verifiers == {"math"}:
            log.warning(
                f"The evaluation set '{name}' is graded by math, but the training data by "
                f"{', '.join(sorted(training.verifiers))}. Choose the set's verifier with --eval.verifier."
            )

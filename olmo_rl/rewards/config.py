"""How a completion is rewarded."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from olmo_core.config import Config

from olmo_rl.errors import UsageError
from olmo_rl.rewards.model import RewardModel
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.rewards.verifiers import import_path, resolve
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class VerifierConfig(Config):
    """What a verifier's name stands for."""

    function: str | None = field(default=None, metadata=holds(PathKind.FUNCTION))
    """A function or class as "module:name" or "file.py:name", an entry point, or a built-in verifier. By default, the
    built-in verifier or entry point with this verifier's own name."""
    model: str | None = field(default=None, metadata=holds(PathKind.MODEL))
    """Or else a reward model: a folder or hub name that `AutoModelForSequenceClassification` loads."""
    weight: float = 1.0
    """Multiplies its score in the sum over a row's verifiers."""
    device: str = "cpu"
    """Where a reward model runs, such as "cuda:7"."""


@dataclass
class RewardConfig(RewardSettings, Config):
    """The reward: `scale` times the weighted sum of the row's verifiers, plus the format reward, less penalties."""

    verifiers: dict[str, str | VerifierConfig] = field(default_factory=dict, metadata=holds(PathKind.FUNCTION))
    """Names that rows may use besides "math", "gsm8k", "exact" and "format". A string stands for its `function`."""

    def _definitions(self) -> dict[str, VerifierConfig]:
        return {
            str(name).lower(): VerifierConfig(value) if isinstance(value, str) else value
            for name, value in self.verifiers.items()
        }

    def _models(self) -> dict[str, RewardModel]:
        return {name: RewardModel(each.model, each.device) for name, each in self._definitions().items() if each.model}

    def validate(self) -> None:
        RewardSettings.validate(self)
        for name, verifier in self._definitions().items():
            if not math.isfinite(verifier.weight):
                raise UsageError(f"The weight of the verifier '{name}' must be a finite number, not {verifier.weight}.")
            if verifier.model and verifier.function:
                raise UsageError(f"The verifier '{name}' has both a function and a model. Give one.")
            file = "" if verifier.model else import_path(verifier.function or name).rpartition(":")[0]
            if file.endswith(".py") and not os.path.isfile(os.path.expanduser(file)):
                raise UsageError(f"The verifier '{name}' needs {file}, but there is no such file.")

    def check(self, verifier_names: Iterable[str]) -> None:
        """Refuses an unfit reward model or an unknown name. Given a dataset's `verifier_rows`, it names the row."""
        self.validate()
        self._models()
        for name in verifier_names:
            resolve(name, self._definitions(), verifier_names[name] if isinstance(verifier_names, Mapping) else "")

    def build(self, max_tokens: int) -> Scorer:
        self.validate()
        if self.overlong_tokens > max_tokens:
            raise UsageError(f"overlong_tokens ({self.overlong_tokens}) must not exceed max_tokens ({max_tokens}).")
        definitions = self._definitions()
        models = self._models()
        return Scorer(
            self.copy(),
            functions={name: verifier.function or name for name, verifier in definitions.items() if name not in models},
            models=models,
            weights={name: verifier.weight for name, verifier in definitions.items()},
            max_tokens=max_tokens,
        )

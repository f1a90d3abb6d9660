"""How a completion is rewarded."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from typing import Any
from weakref import WeakKeyDictionary

from olmo_core.config import Config

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.rewards.registry import CheckedRow, Registry, read_definitions
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.rewards.settings import Implementation, JudgeSettings, RewardSettings, VerifierSettings
from olmo_rl.store.path_fields import PathKind, holds

_checked_with: WeakKeyDictionary[PromptDataset, str] = WeakKeyDictionary()
"""Several layers check a run's dataset, and reading every row once is enough."""


@dataclass
class VerifierConfig(VerifierSettings, Config):
    """What a verifier's name stands for: code, a reward model, or a question for the judge.

    VerifierConfig("mine.py:length", weight=-0.5)
    """


@dataclass
class RewardConfig(RewardSettings, Config):
    """The reward: `scale` times the weighted sum of the row's verifiers, plus the format reward, less penalties.

    RewardConfig(scale=10, verifiers={"short": lambda completion, ground_truth: len(completion) < 80})
    """

    verifiers: dict[str, Implementation | VerifierConfig] = field(
        default_factory=dict, metadata=holds(PathKind.FUNCTION)
    )
    """Names that rows may use besides the built-in ones. A string, or in Python a function, stands for `function`."""

    def validate(self) -> None:
        check_field_types(self, "rewards")
        RewardSettings.validate(self)
        read_definitions(self.verifiers)

    def check(self, verifier_names: Iterable[str]) -> None:
        """Refuses an unfit reward model or an unknown name. Given a dataset's `verifier_rows`, it names the row."""
        registry = self._registry()
        for name, definition in registry.definitions.items():
            if definition.model or definition.judge_prompt:
                registry.get(name)
        for name in verifier_names:
            registry.get(registry.resolve(name, verifier_names[name] if isinstance(verifier_names, Mapping) else ""))

    def check_dataset(self, dataset: PromptDataset) -> None:
        """Everything that can be found wrong, on this machine, before any completion is sampled."""
        self.check(dataset.verifier_rows)
        if _checked_with.get(dataset) != repr(self):
            self.check_rows(dataset.rows())
            _checked_with[dataset] = repr(self)
        registry = self._registry()
        for name in dataset.verifier_rows:
            registry.get(registry.resolve(name)).check_machine()

    def check_rows(self, rows: Iterable[CheckedRow]) -> None:
        """Refuses a row that could never be graded, and a verifier of the user's that does not load."""
        registry = self._registry()

        async def check_all() -> None:
            try:
                if registry.has_users_code:
                    await registry.pool.start()
                for row in rows:
                    await registry.check_row(row)
            finally:
                await registry.close()

        # A thread of its own, because a notebook's thread already runs an event loop.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(asyncio.run, check_all()).result()

    def without_plumbing(self) -> "RewardConfig":
        """A copy with the defaults for all that says where and how fast to score, and changes no reward."""
        default = RewardConfig()
        judging = {name: getattr(self.judge, name) for name in ("model", "max_tokens", "context_tokens", "temperature")}
        return replace(
            self,
            workers=default.workers,
            load_timeout=default.load_timeout,
            concurrency=default.concurrency,
            judge=JudgeSettings(**judging),
        )

    def build(self, max_tokens: int, *, tokenizer: Any = None, names: Iterable[str] = ()) -> Scorer:
        """`names` are the verifiers that the rows use. The `tokenizer` shows whether a prompt opens a <think> block."""
        self.validate()
        if self.overlong_tokens > max_tokens:
            raise UsageError(f"overlong_tokens ({self.overlong_tokens}) must not exceed max_tokens ({max_tokens}).")
        return Scorer(self._settings(), self.verifiers, max_tokens=max_tokens, tokenizer=tokenizer, names=names)

    def _registry(self) -> Registry:
        self.validate()
        return Registry(self._settings(), self.verifiers)

    def _settings(self) -> RewardSettings:
        """Without this class, which a worker process could unpickle only by importing OLMo-core."""
        return RewardSettings(**{each.name: getattr(self, each.name) for each in fields(RewardSettings)})

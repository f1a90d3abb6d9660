"""From a group's completions to their rewards."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from olmo_rl.errors import RunError
from olmo_rl.rewards import answers
from olmo_rl.rewards.pool import Failure, Outcome, VerifierPool
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.rewards.verifiers import BUILT_IN, resolve
from olmo_rl.types import Completion, Episode, Prompt

log = logging.getLogger(__name__)

MAX_FAILING_GROUPS = 8
"""A user's verifier stops the run when it fails this many groups in a row."""


class BatchScorer(Protocol):
    """A reward that runs outside the pool, such as a reward model."""

    async def start(self) -> None: ...

    async def score(self, prompt: Prompt, texts: Sequence[str]) -> list[float]: ...

    async def close(self) -> None: ...


@dataclass
class Scorer:
    """Scores groups, any number at once, on one event loop."""

    settings: RewardSettings
    functions: Mapping[str, str] = field(default_factory=dict)
    models: Mapping[str, BatchScorer] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    max_tokens: int = 0

    def __post_init__(self) -> None:
        self.pool = VerifierPool(
            {name: name for name in BUILT_IN} | dict(self.functions),
            workers=self.settings.workers or max(2, min(16, (os.cpu_count() or 1) // 2)),
            timeout=self.settings.timeout,
            memory_mb=self.settings.memory_mb,
        )
        self._resolved: dict[tuple[str, ...], list[str]] = {}
        self._failing_groups: Counter[tuple[str, ...]] = Counter()
        self._reported: set[tuple[str, str | None]] = set()

    async def start(self) -> None:
        await self.pool.start()
        for model in self.models.values():
            await model.start()

    async def close(self) -> None:
        self.pool.close()
        for model in self.models.values():
            await model.close()
        await asyncio.sleep(0)  # lets jobs under way release their workers

    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], texts: Sequence[str]
    ) -> tuple[Episode, ...]:
        """An episode for each completion. `texts` are the completions alone, with no prompt and no stop token."""
        if prompt.verifiers not in self._resolved:
            defined = [*self.functions, *self.models]
            self._resolved[prompt.verifiers] = [resolve(name, defined, f"Row {prompt.id}") for name in prompt.verifiers]
        names, truth = self._resolved[prompt.verifiers], prompt.ground_truth
        truths = truth if isinstance(truth, list) and len(truth) == len(names) > 1 else [truth] * len(names)
        checks = [name for name in names if name not in self.models]

        settings = self.settings
        uses_format = settings.require_format or settings.format_reward
        formatted = [not uses_format or answers.answer_element(text) is not None for text in texts]
        graded = [
            index
            for index, completion in enumerate(completions)
            if not (completion.truncated and settings.truncated_reward is not None)
            and (formatted[index] or not settings.require_format)
        ]
        outcomes: list[Outcome] = [[]] * len(graded)
        if checks and graded:
            outcomes = await self.pool.run(
                checks,
                [truth for name, truth in zip(names, truths, strict=True) if name not in self.models],
                [dict(message) for message in prompt.messages],
                [(texts[index], completions[index].truncated) for index in graded],
            )
            self._watch(prompt, checks, outcomes, [texts[index] for index in graded])
        learned = [0.0] * len(graded)
        for name in names:
            if name in self.models and graded:
                scores = await self.models[name].score(prompt, [texts[index] for index in graded])
                learned = [a + self.weights.get(name, 1.0) * b for a, b in zip(learned, scores, strict=True)]

        weights = [self.weights.get(name, 1.0) for name in checks]
        results = dict(zip(graded, zip(outcomes, learned, strict=True), strict=True))
        episodes = []
        for index, (completion, text) in enumerate(zip(completions, texts, strict=True)):
            outcome, total = results.get(index, (None, 0.0))
            verified, correct, fault = 0.0, False, None
            if isinstance(outcome, Failure):
                fault = outcome.fault
            elif outcome is not None:
                correct = bool(outcome)
                for weight, value in zip(weights, outcome, strict=True):
                    total += weight * value
                    correct = correct and (value >= 1 or weight < 0)
                verified = settings.scale * total + settings.format_reward * formatted[index]
            masked = "truncated" if settings.mask_truncated and completion.truncated else None
            episodes.append(
                Episode(completion, text, self._penalize(completion, verified), correct, verified, masked, fault)
            )
        return tuple(episodes)

    def _penalize(self, completion: Completion, reward: float) -> float:
        settings = self.settings
        if completion.truncated and settings.truncated_reward is not None:
            reward = settings.truncated_reward
        if settings.overlong_tokens:
            excess = len(completion.tokens) - (self.max_tokens - settings.overlong_tokens)
            reward -= settings.overlong_penalty * min(1.0, max(0, excess) / settings.overlong_tokens)
        return reward

    def _watch(self, prompt: Prompt, names: list[str], outcomes: list[Outcome], texts: list[str]) -> None:
        """Tells a broken verifier from an unlucky sample."""
        failures = [(item, text) for item, text in zip(outcomes, texts, strict=True) if isinstance(item, Failure)]
        report = ""
        for failure, text in failures:
            report = (
                f"The verifier '{failure.verifier or ', '.join(names)}' failed on row {prompt.id} of {prompt.source}, "
                f"with ground truth {prompt.ground_truth!r:.200} and a completion that ends {text[-200:]!r}.\n"
                f"{failure.detail.rstrip()}"
            )
            if failure.fatal:
                raise RunError(report)
            if (failure.fault, failure.verifier) not in self._reported:
                self._reported.add((failure.fault, failure.verifier))
                log.warning("%s\nThe sample gets no reward. Further such failures are only counted.", report)
        raised = sum(failure.fault == "error" for failure, _ in failures)
        if 2 * raised < len(outcomes) and len(failures) < len(outcomes):
            self._failing_groups[prompt.verifiers] = 0
        elif any(self.functions.get(name, name) not in BUILT_IN for name in names):
            self._failing_groups[prompt.verifiers] += 1
            if self._failing_groups[prompt.verifiers] >= MAX_FAILING_GROUPS:
                raise RunError(f"A verifier keeps failing, on {MAX_FAILING_GROUPS} prompts in a row. {report}")

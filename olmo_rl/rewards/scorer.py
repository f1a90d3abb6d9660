"""From a group's completions to their rewards."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.notices import NOTICE
from olmo_rl.rewards import answers
from olmo_rl.rewards.faults import FaultWatch
from olmo_rl.rewards.protocol import Attempt, Exhausted, Fault, Score, Verdict
from olmo_rl.rewards.registry import Registry, split_ground_truth
from olmo_rl.rewards.settings import Implementation, RewardSettings, VerifierSettings
from olmo_rl.rewards.tasks import together
from olmo_rl.types import NO_VERDICT, Completion, Episode, Prompt

log = logging.getLogger(__name__)


class Scorer:
    """Scores groups, any number at once, on one event loop.

    `names` are the verifiers that the rows use, if known: these start with `start`, and others when first needed.
    The `tokenizer` shows whether a prompt ends inside a <think> block.

        scorer = Scorer(RewardSettings(), {"mine": "mine.py:grade"})
        await scorer.start()
        episodes = await scorer.score(prompt, completions, texts)
        await scorer.close()
    """

    def __init__(
        self,
        settings: RewardSettings,
        definitions: Mapping[str, Implementation | VerifierSettings] | None = None,
        *,
        max_tokens: int = 0,
        tokenizer: Any = None,
        names: Iterable[str] = (),
    ) -> None:
        self.settings = settings
        self.max_tokens = max_tokens
        self.registry = Registry(settings, definitions or {})
        self._tokenizer = tokenizer
        self._names = list(names)
        self._resolved: dict[str, str] = {}
        self._faults = FaultWatch(settings.on_fault)

    async def start(self) -> None:
        await self.registry.pool.start()
        for name in self._names:
            await self.registry.started(self._resolve(name, ""))

    async def close(self) -> None:
        await self.registry.close()

    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], texts: Sequence[str], *, opened_thinking: bool = False
    ) -> tuple[Episode, ...]:
        """An episode for each completion. `texts` are the completions alone, with no prompt and no stop token."""
        names = [self._resolve(name, f"Row {prompt.id}") for name in prompt.verifiers]
        graded = [index for index, text in enumerate(texts) if self._is_graded(completions[index], text)]
        verdicts: dict[int, list[tuple[str, Verdict]]] = {index: [] for index in graded}
        if graded:
            messages = [dict(message) for message in prompt.messages]
            opened_thinking = opened_thinking or self._opens_thinking(prompt)
            jobs = []
            for name, truth in zip(names, split_ground_truth(prompt.ground_truth, len(names)), strict=True):
                attempts = [
                    Attempt(
                        texts[index], truth, completions[index].truncated, messages, prompt.columns, opened_thinking
                    )
                    for index in graded
                ]
                jobs.append((name, prompt, attempts))
            for name, found in zip(names, await together(self._verify, jobs), strict=True):
                for index, verdict in zip(graded, found, strict=True):
                    verdicts[index].append((name, verdict))
        return tuple(
            self._episode(completion, text, verdicts.get(index))
            for index, (completion, text) in enumerate(zip(completions, texts, strict=True))
        )

    def _resolve(self, name: str, where: str) -> str:
        if name not in self._resolved:
            resolved = self._resolved[name] = self.registry.resolve(name, where)
            if resolved != name.lower():
                log.log(NOTICE, "Rows that name '%s' are graded by '%s', which begins that name.", name, resolved)
        return self._resolved[name]

    def _is_graded(self, completion: Completion, text: str) -> bool:
        if completion.truncated and self.settings.truncated_reward is not None:
            return False
        return not self.settings.require_format or answers.answer_element(text) is not None

    def _opens_thinking(self, prompt: Prompt) -> bool:
        return self._tokenizer is not None and answers.opens_thinking(prompt.tokens, self._tokenizer)

    async def _verify(self, name: str, prompt: Prompt, attempts: list[Attempt]) -> Sequence[Verdict]:
        verifier = await self.registry.started(name)
        if verifier.is_users:  # Cheap, and a caller may not have checked its rows.
            try:
                verifier.check_row(attempts[0].ground_truth, prompt.columns)
            except ValueError as error:
                raise UsageError(f"Row {prompt.id}: the verifier '{name}' cannot grade it: {error}") from None
        verdicts = await verifier.verify_group(attempts)
        self._faults.note(name, prompt, attempts, verdicts, is_users=verifier.is_users)
        return verdicts

    def _episode(self, completion: Completion, text: str, verdicts: list[tuple[str, Verdict]] | None) -> Episode:
        """`verdicts` is None for a completion that is not graded."""
        settings = self.settings
        masked = "truncated" if settings.mask_truncated and completion.truncated else None
        if verdicts is None:
            return Episode(completion, text, self._penalize(completion, 0.0), masked=masked)

        total, fault = 0.0, None
        parts: dict[str, float] = {}
        solved: list[bool] = []
        for name, verdict in verdicts:
            if isinstance(verdict, Fault):
                if settings.on_fault == "mask":
                    return Episode(completion, text, 0.0, masked=NO_VERDICT, fault=verdict.kind)
                return Episode(completion, text, self._penalize(completion, 0.0), masked=masked, fault=verdict.kind)
            if isinstance(verdict, Exhausted):
                fault, verdict = verdict.kind, Score(0.0)
            assert isinstance(verdict, Score)
            weight = self.registry.weight(name)
            total += weight * verdict.value
            _add_parts(parts, name, verdict)
            if self.registry.get(name).decides_correct:
                is_right = verdict.value >= 1 if verdict.correct is None else verdict.correct
                solved.append(is_right or weight < 0)

        verified = settings.scale * total
        if settings.format_reward and answers.answer_element(text) is not None:
            verified += settings.format_reward
        correct = bool(solved) and all(solved)
        return Episode(completion, text, self._penalize(completion, verified), correct, verified, masked, fault, parts)

    def _penalize(self, completion: Completion, reward: float) -> float:
        settings = self.settings
        if completion.truncated and settings.truncated_reward is not None:
            reward = settings.truncated_reward
        if settings.overlong_tokens:
            excess = len(completion.tokens) - (self.max_tokens - settings.overlong_tokens)
            reward -= settings.overlong_penalty * min(1.0, max(0, excess) / settings.overlong_tokens)
        return reward


def _add_parts(parts: dict[str, float], name: str, score: Score) -> None:
    label = name.rpartition(":")[2]  # The command line may name a verifier by its whole path.
    parts[label] = parts.get(label, 0.0) + score.value
    for part, value in score.parts.items():
        parts[f"{label}/{part}"] = parts.get(f"{label}/{part}", 0.0) + value

"""The audit of one step's samples: what the backward passes saw, against what the rollouts say was sampled."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isclose
from statistics import fmean

import numpy as np

from olmo_rl.store.checksum import token_checksum
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.store.witness import ZERO_ADVANTAGE, WitnessRecord
from olmo_rl.types import Episode, Group, Visit


@dataclass(frozen=True)
class _Context:
    """What a visit to one context of an episode must have seen."""

    tokens: int
    checksum: int
    context_checksum: int


class SampleAudit:
    def __init__(self, rollouts: StepRollouts, record: WitnessRecord) -> None:
        self._rollouts, self._record = rollouts, record
        self._abandoned = Counter(record.abandoned)
        self.skipped: Counter[str] = Counter()
        """Samples that had no backward pass, by reason."""
        self.passed_over = 0
        """Samples with an advantage, to which the user's own loss gave no gradient."""

    def problems(self) -> Iterator[str]:
        visits: dict[str, list[Visit]] = defaultdict(list)
        for visit in self._record.visits:
            visits[visit.sample].append(visit)
        for group in self._rollouts.trained:
            for index, episode in enumerate(group.episodes):
                sample = group.sample_id(index)
                for problem in self._check_sample(sample, group, episode, visits.pop(sample, [])):
                    yield f"sample {sample} {problem}"
        for sample in visits:
            yield f"sample {sample} was trained on, but is not in the batch"
        if self.passed_over and not any(self._record.grad_norms):
            yield "the loss gave no gradient at all, although samples had an advantage"

    def _check_sample(self, sample: str, group: Group, episode: Episode, visits: list[Visit]) -> Iterator[str]:
        advantaged = self._advantaged_tokens(sample, group, episode)
        reason = self._record.skipped.get(sample)
        if reason == ZERO_ADVANTAGE and advantaged:
            yield "was skipped for zero advantage, but " + (
                "its reward is not its group's mean" if self._record.advantaged_tokens is None else "had one"
            )
        elif reason not in (None, ZERO_ADVANTAGE, episode.masked):
            yield f"was skipped as '{reason}', which its rollout does not bear out"

        versions, current = np.asarray(episode.completion.versions), self._rollouts.step - 1
        if versions.size and not current - self._rollouts.max_staleness <= versions.min() <= versions.max() <= current:
            yield f"has tokens of versions {versions.min()} to {versions.max()}, outside the staleness bound"

        if episode.masked and visits:
            yield f"is masked ({episode.masked}), but was trained on"
        else:
            yield from _check_visits(visits, self._planned_passes(sample), _contexts(group, episode))

        if any(_lacks_gradient(visit, len(episode.completion.tokens) - advantaged) for visit in visits):
            if self._record.users_loss:
                self.passed_over += 1
            else:
                yield "has an advantage but got no gradient, and neither clipping nor a mask explains it"

    def _advantaged_tokens(self, sample: str, group: Group, episode: Episode) -> int:
        if not episode.has_reward:
            return 0
        if self._record.advantaged_tokens is not None:
            return self._record.advantaged_tokens.get(sample, len(episode.completion.tokens))
        mean = fmean(other.reward for other in group.episodes if other.has_reward)
        return 0 if isclose(episode.reward, mean, rel_tol=1e-6, abs_tol=1e-12) else len(episode.completion.tokens)

    def _planned_passes(self, sample: str) -> int:
        """How often each of the sample's contexts should have been visited. If never, the reason is counted."""
        record = self._record
        if record.step_skipped or sample in record.skipped:
            self.skipped[record.skipped.get(sample, "step skipped")] += 1
            return 0
        passes = record.epochs - self._abandoned[sample]
        if passes == 0:
            self.skipped["non-finite update"] += 1
        return passes


def _contexts(group: Group, episode: Episode) -> list[_Context]:
    prompt, sampled_tokens = group.prompt.tokens, episode.completion.tokens
    sequences: list[tuple[np.ndarray, Sequence[tuple[int, int]]]]
    if episode.turns:
        sequences = [(np.asarray(sequence.tokens), sequence.spans) for sequence in episode.sequences(prompt)]
    else:
        # The same for a single reply, at the speed of arrays.
        sequences = [(np.concatenate([prompt, sampled_tokens]), [(len(prompt), len(prompt) + len(sampled_tokens))])]
    contexts = []
    for tokens, spans in sequences:
        sampled = np.concatenate([np.arange(start, end) for start, end in spans])
        if len(sampled):
            # The position before a sampled token predicts it, and the last of those reads everything before it.
            read = np.arange(sampled[-1])
            checksum = token_checksum(sampled - 1, tokens[sampled])
            contexts.append(_Context(len(sampled), checksum, token_checksum(read, tokens[read])))
    return contexts


def _check_visits(visits: list[Visit], passes: int, contexts: list[_Context]) -> Iterator[str]:
    planned = contexts * passes
    if len(visits) != len(planned):
        ranks = f" (ranks {sorted(visit.rank for visit in visits)})" if visits else ""
        yield f"had {len(visits)} backward passes{ranks}, not the {len(planned)} planned"
    elif Counter((v.tokens, v.checksum) for v in visits) != Counter((c.tokens, c.checksum) for c in planned):
        yield "was trained on other positions or tokens than those sampled"
    elif all(visit.context_checksum is not None for visit in visits):
        seen = Counter((visit.checksum, visit.context_checksum) for visit in visits)
        if seen != Counter((context.checksum, context.context_checksum) for context in planned):
            yield "was trained after another prompt, or other replies of the environment, than it was sampled after"


def _lacks_gradient(visit: Visit, tokens_without_advantage: int) -> bool:
    """Whether it had none, although some token of it had an advantage and was neither clipped nor masked."""
    if visit.held_back is None:
        return False
    return visit.mass == 0 and visit.held_back + tokens_without_advantage < visit.tokens

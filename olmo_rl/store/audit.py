"""Checks a run's records against each other: the ledger's admissions, the rollouts, and what backward passes saw."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import isclose
from statistics import fmean

import numpy as np

from olmo_rl.errors import UsageError
from olmo_rl.store.checksum import target_checksum
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from olmo_rl.store.witness import ZERO_ADVANTAGE, Testimony, read_testimony
from olmo_rl.types import Episode, Group, Visit


@dataclass
class Verdict:
    steps: int = 0
    groups: Counter[str] = field(default_factory=Counter)
    """Trained, filtered, failed and pending."""
    visits: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """Samples of trained groups that had no backward pass, by reason."""
    problems: list[str] = field(default_factory=list)

    def summary(self) -> str:
        groups = ", ".join(f"{self.groups[name]} {name}" for name in ("trained", "filtered", "failed", "pending"))
        skipped = "".join(f"; {count} skipped ({reason})" for reason, count in self.skipped.items())
        outcome = f"FAILED with {len(self.problems)} problems" if self.problems else "Clean"
        return f"{outcome}: {self.steps} steps. Groups: {groups}. Samples: {self.visits} visits{skipped}."


def audit(folder: RunFolder) -> Verdict:
    checkpoints = folder.checkpoint_steps()
    verdict = Verdict(steps=max(folder.rollout_steps() + checkpoints, default=0))
    settled: set[int] = set()
    prompts: set[tuple[int, str]] = set()
    for step in range(verdict.steps + 1):
        try:
            if step:
                verdict.problems += [f"step {step}: {p}" for p in _check_step(folder, step, verdict, settled, prompts)]
            if step in checkpoints and (path := folder.checkpoint(step) / LEDGER_FILE).exists():
                saved = read_groups(path, SavedLedger)
                held = [group.id for group in saved.running + saved.finished + saved.filtered + saved.failed]
                problems = _check_admissions(saved.state["admitted"], settled, held)
                verdict.problems += [f"checkpoint of step {step}: {problem}" for problem in problems]
                verdict.groups["pending"] = len(held)
        except UsageError as error:
            verdict.problems.append(f"step {step}: {error}")
    return verdict


def _check_step(
    folder: RunFolder, step: int, verdict: Verdict, settled: set[int], prompts: set[tuple[int, str]]
) -> Iterator[str]:
    rollouts = read_groups(folder.rollouts(step), StepRollouts)
    for outcome in ("trained", "filtered", "failed"):
        for group in getattr(rollouts, outcome):
            verdict.groups[outcome] += 1
            if group.id in settled:
                yield f"group {group.id} is recorded twice"
            elif (group.epoch, group.prompt.id) in prompts:
                yield f"group {group.id} repeats prompt {group.prompt.id!r} in epoch {group.epoch}"
            settled.add(group.id)
            prompts.add((group.epoch, group.prompt.id))
    verdict.groups["pending"] = len(rollouts.pending)
    yield from _check_admissions(rollouts.admitted, settled, rollouts.pending)

    testimony = read_testimony(folder.witness(step))
    if not testimony.witnessed:
        yield "the witness was off (train_module.witness), so nothing is proven"
        return
    visits: dict[str, list[Visit]] = defaultdict(list)
    for visit in testimony.visits:
        visits[visit.sample].append(visit)
    verdict.visits += len(testimony.visits)
    abandoned = Counter(testimony.abandoned)
    for group in rollouts.trained:
        for index, episode in enumerate(group.episodes):
            sample = group.sample_id(index)
            planned, reason = _plan(testimony, sample, abandoned[sample])
            if reason:
                verdict.skipped[reason] += 1
            problems = [
                *_check_reason(testimony.skipped.get(sample), group, episode),
                *_check_versions(rollouts, episode),
                *_check_visits(visits.pop(sample, []), planned, group, episode),
            ]
            yield from (f"sample {sample} {problem}" for problem in problems)
    yield from (f"sample {sample} was trained on, but is not in the batch" for sample in visits)


def _check_admissions(admitted: int, settled: set[int], pending: Iterable[int]) -> Iterator[str]:
    """Ids count admissions, so each one below `admitted` is either settled or pending."""
    pending = set(pending)
    yield from (f"group {group_id} is both settled and pending" for group_id in pending & settled)
    if len(settled) + len(pending) != admitted or max(pending, default=-1) >= admitted:
        strays = sorted(set(range(admitted)) ^ (settled | pending))
        if strays:
            yield f"{admitted} groups were admitted, but these are not accounted for: {strays[:10]}"


def _plan(testimony: Testimony, sample: str, abandoned: int) -> tuple[int, str | None]:
    """How many visits the sample should have, and why none."""
    if testimony.step_skipped:
        return 0, "step skipped"
    if sample in testimony.skipped:
        return 0, testimony.skipped[sample]
    return testimony.epochs - abandoned, "non-finite update" if abandoned == testimony.epochs else None


def _check_reason(reason: str | None, group: Group, episode: Episode) -> Iterator[str]:
    if reason == ZERO_ADVANTAGE:
        if not isclose(episode.reward, fmean(e.reward for e in group.episodes), rel_tol=1e-6, abs_tol=1e-12):
            yield "was skipped for zero advantage, but its reward is not its group's mean"
    elif reason is not None and reason != episode.masked:
        yield f"was skipped as '{reason}', which its rollout does not bear out"


def _check_versions(rollouts: StepRollouts, episode: Episode) -> Iterator[str]:
    versions, current = np.asarray(episode.completion.versions), rollouts.step - 1
    if versions.size and not current - rollouts.max_staleness <= versions.min() <= versions.max() <= current:
        yield f"has tokens of versions {versions.min()} to {versions.max()}, outside the staleness bound"


def _check_visits(visits: list[Visit], planned: int, group: Group, episode: Episode) -> Iterator[str]:
    if episode.masked and visits:
        yield f"is masked ({episode.masked}), but was trained on"
    elif len(visits) != planned:
        ranks = f" (ranks {sorted(visit.rank for visit in visits)})" if visits else ""
        yield f"had {len(visits)} backward passes{ranks}, not the {planned} planned"
    tokens, first = episode.completion.tokens, len(group.prompt.tokens) - 1
    checksum = target_checksum(np.arange(first, first + len(tokens)), tokens)
    if any((visit.tokens, visit.checksum) != (len(tokens), checksum) for visit in visits):
        yield "was trained on other positions or tokens than those sampled"

"""Checks a run's records against each other: the ledger's admissions, the rollouts, and what backward passes saw."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.store.audit_samples import SampleAudit
from olmo_rl.store.ending import Outcome, read_ending
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.integrity import find_damage
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from olmo_rl.store.witness import read_witness_record


@dataclass
class Verdict:
    steps: int = 0
    groups: Counter[str] = field(default_factory=Counter)
    """Trained, filtered, failed and pending."""
    visits: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """Samples of trained groups that had no backward pass, by reason."""
    passed_over: int = 0
    """Samples with an advantage, to which the user's own loss gave no gradient."""
    problems: list[str] = field(default_factory=list)

    def summary(self) -> str:
        outcome = f"FAILED with {_count(len(self.problems), 'problem')}" if self.problems else "Clean"
        groups = ", ".join(f"{self.groups[name]} {name}" for name in ("trained", "filtered", "failed", "pending"))
        samples = [_count(self.visits, "visit")]
        samples += [f"{count} skipped ({reason})" for reason, count in self.skipped.items()]
        if self.passed_over:
            samples.append(f"{self.passed_over} got no gradient from the run's own loss")
        return f"{outcome}: {_count(self.steps, 'step')}. Groups: {groups}. Samples: {'; '.join(samples)}."


def audit(folder: RunFolder) -> Verdict:
    return _RunAudit(folder).run()


class _RunAudit:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._verdict = Verdict()
        self._settled: set[int] = set()
        """The groups that some step trained on or discarded."""
        self._drawn: set[tuple[int, str]] = set()
        """Their epochs and prompts."""

    def run(self) -> Verdict:
        folder, verdict = self._folder, self._verdict
        checkpoints = folder.checkpoint_steps()
        logged = {row.get(metric_names.STEP, 0) for row in read_metrics(folder.metrics)}
        # A step writes its witness record, its rollouts, its metrics and its checkpoint, in that order. So each of
        # these proves that those before it were written, and a kill can leave only the last step unfinished.
        finished_at = self._finished_at()
        verdict.steps = max([*folder.rollout_steps(), *logged, *checkpoints, finished_at])
        while folder.witness(verdict.steps + 2).exists():
            verdict.steps += 1
        for step in range(verdict.steps + 1):
            if step:
                self._collect(f"step {step}", self._check_step(step))
            if step and step not in logged and (step < verdict.steps or step == finished_at):
                verdict.problems.append(f"step {step}: {folder.metrics} has no row for it")
            if step in checkpoints:
                self._collect(f"checkpoint of step {step}", self._check_checkpoint(step))
        return verdict

    def _finished_at(self) -> int:
        """The last step of a run that says that it finished, and so left no step half written. Otherwise 0."""
        try:
            ending = read_ending(self._folder.path)
        except UsageError as error:
            self._verdict.problems.append(str(error))
            return 0
        return ending.step if ending is not None and ending.outcome == Outcome.FINISHED else 0

    def _collect(self, place: str, problems: Iterator[str]) -> None:
        """A record that cannot be read is one more problem."""
        try:
            for problem in problems:
                self._verdict.problems.append(f"{place}: {problem}")
        except UsageError as error:
            self._verdict.problems.append(f"{place}: {error}")

    def _check_step(self, step: int) -> Iterator[str]:
        verdict = self._verdict
        rollouts = read_groups(self._folder.rollouts(step), StepRollouts)
        for outcome in ("trained", "filtered", "failed"):
            for group in getattr(rollouts, outcome):
                verdict.groups[outcome] += 1
                if group.id in self._settled:
                    yield f"group {group.id} is recorded twice"
                elif (group.epoch, group.prompt.id) in self._drawn:
                    yield f"group {group.id} repeats prompt {group.prompt.id!r} in epoch {group.epoch}"
                self._settled.add(group.id)
                self._drawn.add((group.epoch, group.prompt.id))
        yield from self._check_admissions(rollouts.admitted, rollouts.pending)

        record = read_witness_record(self._folder.witness(step))
        if not record.witnessed:
            yield "the witness was off (train_module.witness), so nothing is proven"
            return
        samples = SampleAudit(rollouts, record)
        yield from samples.problems()
        verdict.visits += len(record.visits)
        verdict.skipped += samples.skipped
        verdict.passed_over += samples.passed_over

    def _check_checkpoint(self, step: int) -> Iterator[str]:
        checkpoint = self._folder.checkpoint(step)
        if damage := find_damage(checkpoint):
            yield f"it is damaged: {damage}"
            return
        if (self._folder.path / "replay.json").exists():
            return  # A replay samples nothing, so it has no ledger.
        saved = read_groups(checkpoint / LEDGER_FILE, SavedLedger)
        held = [group.id for group in saved.running + saved.finished + saved.filtered + saved.failed]
        yield from self._check_admissions(saved.state["admitted"], held)

    def _check_admissions(self, admitted: int, pending: Iterable[int]) -> Iterator[str]:
        """Ids count admissions, so each one below `admitted` is either settled or pending."""
        pending, settled = set(pending), self._settled
        self._verdict.groups["pending"] = len(pending)
        for group_id in pending & settled:
            yield f"group {group_id} is both settled and pending"
        if len(settled) + len(pending) != admitted or max(pending, default=-1) >= admitted:
            strays = sorted(set(range(admitted)) ^ (settled | pending))
            if strays:
                yield f"{admitted} groups were admitted, but these are not accounted for: {strays[:10]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"

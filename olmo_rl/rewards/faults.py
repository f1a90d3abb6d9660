"""Telling a broken verifier from an unlucky sample."""

import logging
from collections import Counter
from collections.abc import Sequence

from olmo_rl.errors import RunError
from olmo_rl.rewards.protocol import ABSTAINED, Attempt, Exhausted, Fault, Score, Unusable, Verdict
from olmo_rl.types import Prompt

log = logging.getLogger(__name__)

MAX_FAILING_GROUPS = 8
"""A user's verifier stops the run when it fails this many groups in a row."""


class FaultWatch:
    """Reports the first fault of each kind, and raises RunError for a verifier that is broken."""

    def __init__(self, on_fault: str) -> None:
        self._fate = "is left out of training and of mean rewards" if on_fault == "mask" else "scores 0"
        self._failing_groups: Counter[str] = Counter()
        self._reported: set[tuple[str, str, bool]] = set()

    def note(
        self, name: str, prompt: Prompt, attempts: Sequence[Attempt], verdicts: Sequence[Verdict], *, is_users: bool
    ) -> None:
        report = ""
        failures: list[Fault] = []
        for attempt, verdict in zip(attempts, verdicts, strict=True):
            if isinstance(verdict, Score):
                continue
            report = (
                f"The verifier '{name}' failed on row {prompt.id} of {prompt.source}, with ground truth "
                f"{attempt.ground_truth!r:.200} and a completion that ends {attempt.completion[-200:]!r}.\n"
                f"{verdict.reason.rstrip()}"
            )
            if isinstance(verdict, Unusable):
                raise RunError(report)
            abstained = verdict == ABSTAINED
            if (name, verdict.kind, abstained) not in self._reported:
                self._reported.add((name, verdict.kind, abstained))
                fate = "is wrong" if isinstance(verdict, Exhausted) else self._fate
                log.warning("%s\nThe sample %s. Further such failures are only counted.", report, fate)
            if isinstance(verdict, Fault) and not abstained:
                failures.append(verdict)

        raised = sum(failure.kind == "error" for failure in failures)
        if not is_users or (2 * raised < len(verdicts) and len(failures) < len(verdicts)):
            self._failing_groups[name] = 0
            return
        self._failing_groups[name] += 1
        if self._failing_groups[name] >= MAX_FAILING_GROUPS:
            raise RunError(f"A verifier keeps failing, on {MAX_FAILING_GROUPS} prompts in a row. {report}")

"""The finished evaluations in a run folder."""

import logging
from dataclasses import dataclass
from typing import Any

from olmo_rl.evals.folder import EvalFolder
from olmo_rl.store.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    step: int
    summary: dict[str, Any]

    @property
    def accuracy(self) -> float:
        return self.summary["avg_at_k"]

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.summary["avg_at_k_interval"]
        return low, high

    def __str__(self) -> str:
        return f"{self.accuracy:.3f} (95% interval {self.interval[0]:.2f} to {self.interval[1]:.2f})"


def read_evaluations(folder: RunFolder) -> dict[str, list[Evaluation]]:
    """By the set's name, in the order of steps. Unlike `metrics.jsonl`, they include step 0."""
    found: dict[str, list[Evaluation]] = {}
    for path in folder.path.glob("eval/step*/*/summary.json"):
        try:
            step, summary = int(path.parts[-3].removeprefix("step")), EvalFolder(path.parent).summary()
        except ValueError as error:
            log.warning(f"Left out the evaluation in {path.parent}. {error}")
            continue
        if summary is not None:  # A run that resumes removes the evaluations of the steps that it takes again.
            found.setdefault(path.parent.name, []).append(Evaluation(step, summary))
    return {name: sorted(found[name], key=lambda evaluation: evaluation.step) for name in sorted(found)}

"""The finished evaluations in a run folder."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from olmo_rl.evals.folder import EvalFolder
from olmo_rl.store.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    step: int
    summary: dict[str, Any]
    has_accuracy: bool = True
    """False where the rewards are graded and no sample has ever been `correct`, so that only their mean tells."""

    @property
    def accuracy(self) -> float:
        return self.summary["avg_at_k"]

    @property
    def mean_reward(self) -> float:
        return self.summary.get("mean_reward", self.accuracy)

    @property
    def is_graded(self) -> bool:
        """The mean reward says something that the accuracy does not."""
        return not math.isclose(self.mean_reward, self.accuracy)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.summary["avg_at_k_interval"]
        return low, high

    def __str__(self) -> str:
        accuracy = f"{self.accuracy:.3f} (95% interval {self.interval[0]:.2f} to {self.interval[1]:.2f})"
        reward = f"mean reward {self.mean_reward:.3f}"
        if not self.has_accuracy:
            return reward
        return f"{accuracy}, {reward}" if self.is_graded else accuracy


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
    return {name: _in_order(found[name]) for name in sorted(found)}


def _in_order(evaluations: list[Evaluation]) -> list[Evaluation]:
    has_accuracy = any(each.accuracy for each in evaluations) or not any(each.mean_reward for each in evaluations)
    return [replace(each, has_accuracy=has_accuracy) for each in sorted(evaluations, key=lambda each: each.step)]

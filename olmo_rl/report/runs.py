"""What the report says about a run, apart from its rollouts."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.report.evaluations import read_evaluations
from olmo_rl.report.prompt_results import PromptResults
from olmo_rl.report.run_warnings import read_warnings
from olmo_rl.store.audit import audit
from olmo_rl.store.ending import Ending, Outcome, read_ending
from olmo_rl.store.files import read_json
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.run_record import Stage, read_run_record

_PARTS_OF_A_STEP = {
    "waiting for a batch": metric_names.TIME_WAITING,
    "training": metric_names.TIME_TRAINING,
    "sending weights": metric_names.TIME_WEIGHT_SYNC,
}
_BETWEEN_STEPS = {"evaluating": metric_names.TIME_EVALUATION, "saving": metric_names.TIME_SAVING}


_FAULTS = {
    "timeout": metric_names.VERIFIER_TIMEOUTS,
    "crash": metric_names.VERIFIER_CRASHES,
    "error": metric_names.VERIFIER_ERRORS,
}


class ReportedRun:
    """A run folder, read as far as it can be: the run may be under way, or damaged."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.rows = read_metrics(folder.metrics)
        self.step = self.rows[-1]["step"] if self.rows else 0
        self.evaluations = read_evaluations(folder)
        self.config = read_json(folder.config) if folder.config.exists() else {}
        self.model: str = self.config.get("model", {}).get("name", "")
        """Empty if unknown: a plain OLMo-core script writes no config."""
        self.verdict = audit(folder) if folder.rollout_steps() or self.values(metric_names.REWARD) else None
        """None where there are no rollouts to audit, as in a reward model's run."""
        self.prompts = PromptResults(folder)
        self.warnings = read_warnings(folder)
        self.ending: Ending | None = None
        self.resumes: list[Stage] = []
        """Those that changed a setting."""
        try:
            self.ending = read_ending(folder.path)
            self.resumes = [stage for stage in read_run_record(folder).history if stage.changes]
        except UsageError as error:
            self.warnings.append((str(error), 1))

    @property
    def planned_steps(self) -> int | None:
        duration = self.config.get("trainer", {}).get("max_duration", {})
        return duration["value"] if duration.get("unit") == "steps" else None

    @property
    def outcome(self) -> str:
        if self.ending is None:  # Release 0.1.0 stored none.
            return "finished" if self.step >= (self.planned_steps or math.inf) else "ending not recorded"
        if self.ending.outcome == Outcome.RUNNING:
            return "running" if self.folder.is_in_use() else "stopped"
        return "stopped" if self.ending.outcome == Outcome.INTERRUPTED else str(self.ending.outcome)

    @property
    def reason(self) -> str:
        if self.ending is not None and self.ending.outcome == Outcome.RUNNING and self.outcome == "stopped":
            return "It was killed, with no time to save."
        return self.ending.reason if self.ending is not None else ""

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.points(name)]

    def points(self, name: str) -> list[tuple[int, float]]:
        """Each step that has a value, with it."""
        return [(row["step"], row[name]) for row in self.rows if row.get(name) is not None]

    def verifier_faults(self) -> dict[str, int]:
        """How many samples had each kind, for the kinds that occurred."""
        counts = {kind: int(sum(self.values(name))) for kind, name in _FAULTS.items()}
        return {kind: count for kind, count in counts.items() if count}

    def columns(self) -> dict[str, list[float | None]]:
        """Every metric, a value a row."""
        names = sorted({name for row in self.rows for name in row} - {"step"})
        columns = {"step": [row["step"] for row in self.rows]}
        for name in names:
            columns[name] = [None if _is_not_finite(row, name) else _round(row.get(name)) for row in self.rows]
        return columns

    def steps_not_finite(self) -> dict[str, list[int]]:
        """By metric, where a value was measured and was NaN or infinite."""
        steps = defaultdict(list)
        for row in self.rows:
            for name in row:
                if _is_not_finite(row, name):
                    steps[name].append(row["step"])
        return steps

    def seconds(self) -> dict[str, float]:
        """The learner's time in all, by what it was doing."""
        parts = {label: sum(self.values(name)) for label, name in _PARTS_OF_A_STEP.items()}
        rest = max(0.0, sum(self.values(metric_names.TIME_TOTAL)) - sum(parts.values()))
        return parts | {label: sum(self.values(name)) for label, name in _BETWEEN_STEPS.items()} | {"other": rest}


@dataclass(frozen=True)
class ConfigRow:
    key: str
    values: list[str]
    """One for each run; empty where the run has no such key."""

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1 and self.key != "trainer.save_folder"


def config_table(sections: Sequence[dict[str, Any]], prefix: str = "") -> Iterator[ConfigRow]:
    """The runs' configs by dotted key. A section that is null in one of them takes one row."""
    for key in dict.fromkeys(key for section in sections for key in section):
        values = [section.get(key, {}) for section in sections]
        if any(values) and all(isinstance(value, dict) for value in values):
            yield from config_table(values, f"{prefix}{key}.")
        else:
            texts = [json.dumps(section[key], ensure_ascii=False) if key in section else "" for section in sections]
            yield ConfigRow(prefix + key, texts)


def _is_not_finite(row: dict[str, Any], name: str) -> bool:
    if name == metric_names.GRAD_NORM and row.get(metric_names.SKIPPED_UPDATES) and not row.get(name):
        return True  # A step with no update that could be applied records a norm of 0.
    return name in row and (row[name] is None or not math.isfinite(row[name]))


def _round(value: float | None) -> float | None:
    """Five digits make the page half the size. A value that they would turn into a whole number keeps all of its."""
    if value is None:
        return None
    rounded = float(f"{value:.5g}")
    return value if rounded.is_integer() else rounded

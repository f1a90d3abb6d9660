"""What the report says about a run, apart from its rollouts."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl import metric_names
from olmo_rl.report.evaluations import read_evaluations
from olmo_rl.store.audit import audit
from olmo_rl.store.ending import read_ending
from olmo_rl.store.files import read_json
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics

_PARTS_OF_A_STEP = {
    "waiting for a batch": metric_names.TIME_WAITING,
    "training": metric_names.TIME_TRAINING,
    "sending weights": metric_names.TIME_WEIGHT_SYNC,
}
_BETWEEN_STEPS = {"evaluating": metric_names.TIME_EVALUATION, "saving": metric_names.TIME_SAVING}


class RunRecord:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.rows = read_metrics(folder.metrics)
        self.step = self.rows[-1]["step"] if self.rows else 0
        self.ending = read_ending(folder.path)
        self.evaluations = read_evaluations(folder)
        self.config = read_json(folder.config) if folder.config.exists() else {}
        self.model: str = self.config.get("model", {}).get("name", "")
        """Empty if unknown: a plain OLMo-core script writes no config."""
        self.verdict = audit(folder) if folder.rollout_steps() or self.values(metric_names.REWARD) else None
        """None where there are no rollouts to audit, as in a reward model's run."""

    @property
    def planned_steps(self) -> int | None:
        duration = self.config.get("trainer", {}).get("max_duration", {})
        return duration["value"] if duration.get("unit") == "steps" else None

    def values(self, name: str) -> list[float]:
        return [value for row in self.rows if (value := row.get(name)) is not None]

    def columns(self) -> dict[str, list[float | None]]:
        """Every metric, a value a row. Five digits are more than a chart shows, and make the page half the size."""
        names = sorted({name for row in self.rows for name in row} - {"step"})
        rounded = {name: [_round(row.get(name)) for row in self.rows] for name in names}
        return {"step": [row["step"] for row in self.rows], **rounded}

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


def _round(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None

"""What is known of a run's progress, and its plain form: one line a step."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from olmo_core.train import DurationUnit
from olmo_core.train.callbacks import Callback

from olmo_rl import metric_names
from olmo_rl.report.evaluations import Evaluation, read_evaluations
from olmo_rl.run.logs import printable
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics

_ROLLOUT_FIGURES = {
    metric_names.REWARD: "reward {:.3f}",
    metric_names.LENGTH_MEAN: "length {:,.1f}",
    metric_names.ENTROPY: "entropy {:.2f}",
    metric_names.FILTERED_GROUPS: "filtered {:.0f}",
    metric_names.TOKENS_PER_SECOND: "{:,.0f} tokens/s",
}
_PACE_STEPS = 20
_STEADY = 1.5
"""The pace is steady if neither half of those steps took more than this many times as long as the other."""


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or a full disk is no reason to stop training.
        print(printable(text), file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def figures(row: Mapping[str, float | None]) -> dict[str, str]:
    """A step's main metrics as text, by name. A run without rollouts shows its losses and accuracies."""
    formats = _ROLLOUT_FIGURES
    if metric_names.REWARD not in row:
        formats = {
            name: name.replace("{", "{{").replace("}", "}}") + " {:.3f}"
            for name in row
            if ("loss" in name or "accuracy" in name) and not name.startswith(metric_names.EVAL_PREFIX)
        }
    return {name: form.format(row[name]) for name, form in formats.items() if row.get(name) is not None}


def estimate_seconds_left(step_times: list[float], steps_left: int) -> float | None:
    """From when the last steps ended. None until their pace is steady: a run's first steps are often its slowest."""
    # An even number in each half, since engines that take turns may make every other step a long one.
    half = min(len(step_times) - 1, _PACE_STEPS) // 4 * 2
    if half < 4:
        return None
    earlier = step_times[-half - 1] - step_times[-2 * half - 1]
    later = step_times[-1] - step_times[-half - 1]
    if max(earlier, later) > _STEADY * min(earlier, later):
        return None
    return later / half * steps_left


@dataclass
class ProgressCallback(Callback):
    """Runs on rank 0 only, so it makes no collective. The live view reads it from another thread."""

    priority: ClassVar[int] = 90  # After the folder is rolled back, and before the engines start.

    prints_steps: bool = True
    rows: list[dict[str, float]] = field(default_factory=list)
    """The main metrics of every step so far, those before a resume too."""
    evaluations: dict[str, str] = field(default_factory=dict)
    """The last result of each set, as text."""
    first_step: int | None = None
    """The step that this process began at, once training has begun."""

    def __post_init__(self) -> None:
        self.started = time.monotonic()
        self._step_times: list[float] = []
        self._work: deque[tuple[float, float]] = deque(maxlen=_PACE_STEPS)

    @property
    def last_step(self) -> int:
        stop, steps = self.trainer.hard_stop, self.trainer.max_steps or 0
        return min(steps, stop.value) if stop is not None and stop.unit == DurationUnit.steps else steps

    @property
    def done(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else self.first_step or 0

    def seconds_left(self) -> float | None:
        return estimate_seconds_left(self._step_times, max(0, self.last_step - self.done))

    def pre_train(self) -> None:
        self._folder = RunFolder(self.trainer.save_folder)
        self.rows = [_main_metrics(row["step"], row) for row in read_metrics(self._folder.metrics)]
        self.evaluations = {name: _describe(name, e[-1]) for name, e in read_evaluations(self._folder).items()}
        self.first_step = self.step
        if not self.step:
            say(f"Training to step {self.last_step:,} in {self._folder.path}. Libraries log to train.log there.")
        elif self.step < self.last_step:
            say(f"Resuming {self._folder.path} from the checkpoint of step {self.step:,}, of {self.last_step:,}.")

    def pre_load_batch(self) -> None:
        self._step_times = self._step_times or [time.monotonic()]

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        # A step's metrics come in several parts if it saves or evaluates, and the first has those of training.
        if step > self.done:
            self.rows.append(_main_metrics(step, metrics | self._recent_speed(metrics)))
            self._step_times.append(time.monotonic())
            if self.prints_steps:
                left = self.seconds_left()
                parts = [*figures(self.rows[-1]).values(), *([] if left is None else [f"{clock(left)} left"])]
                say("  ".join([f"step {step:{len(str(self.last_step))}}/{self.last_step}", *parts]))
        if evaluated := {name: value for name, value in metrics.items() if name.startswith(metric_names.EVAL_PREFIX)}:
            results = {name: _describe(name, e[-1]) for name, e in read_evaluations(self._folder).items()}
            results = results or {
                "": f"at step {step:,}: " + ", ".join(f"{k[5:]} {v:.3f}" for k, v in evaluated.items())
            }
            for name, result in results.items():
                if self.evaluations.get(name) != result:
                    say(f"Evaluation {result}")
            self.evaluations = results

    def _recent_speed(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Engines that take turns may sample two batches in one step, and nothing in the next."""
        if metric_names.GENERATED_TOKENS not in metrics:
            return {}
        self._work.append((metrics[metric_names.GENERATED_TOKENS], metrics[metric_names.TIME_TOTAL]))
        tokens, seconds = map(sum, zip(*self._work, strict=True))
        return {metric_names.TOKENS_PER_SECOND: tokens / seconds}


def _describe(name: str, evaluation: Evaluation) -> str:
    return f"at step {evaluation.step:,}: {name} {evaluation}"


def _main_metrics(step: int, metrics: Mapping[str, float]) -> dict[str, float]:
    return {"step": step} | {name: metrics[name] for name in figures(metrics) if math.isfinite(metrics[name])}

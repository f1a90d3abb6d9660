"""What differs between the config that a run has trained with and the one that it resumes with."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olmo_core.train import DurationUnit

from olmo_rl.errors import UsageError
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import config_data
from olmo_rl.run.stored_config import with_absolute_paths

log = logging.getLogger(__name__)

Changes = dict[str, list[Any]]
"""The old and the new value of each key that differs."""

_NOT_SETTINGS = ("format", "trainer.save_folder")
_FOR_TRAINING = (
    *("train_module.", "data_loader.", "eval."),
    *("model.float32_head", "model.routing_replay", "dataset.add_bos", "dataset.date"),
)
_FOR_THE_MACHINE = ("data_loader.engine.", "train_module.watchdog_seconds")


def find_changes(old: BaseRunConfig, new: BaseRunConfig) -> Changes:
    """Two spellings of one path are no change."""
    changes: Changes = {}
    old_data, new_data = (config_data(with_absolute_paths(config, [Path.cwd()])) for config in (old, new))
    _compare(old_data, new_data, "", changes)
    return {key: values for key, values in changes.items() if key not in _NOT_SETTINGS}


def _compare(old: Any, new: Any, key: str, changes: Changes) -> None:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            _compare(old.get(name), new.get(name), f"{key}.{name}" if key else str(name), changes)
    elif old != new:
        changes[key] = [old, new]


def describe_changes(changes: Changes) -> str:
    lines = []
    for key, (old, new) in changes.items():
        lines.append(f"  {key}: {json.dumps(old, ensure_ascii=False)} -> {json.dumps(new, ensure_ascii=False)}")
    return "\n".join(lines)


def refuse_changes_with_no_steps_left(changes: Changes, folder: Path, step: int) -> None:
    """The run would print its old results as if they were those of the new settings."""
    unused = {}
    for key, (old, new) in changes.items():
        is_new_evaluation = key.startswith("eval.sets.") and key.count(".") == 2 and old is None
        if key.startswith(_FOR_TRAINING) and not key.startswith(_FOR_THE_MACHINE) and not is_new_evaluation:
            unused[key] = [old, new]
    if unused:
        raise UsageError(
            f"{folder} already holds step {step:,}, so these changes would have no effect:\n"
            f"{describe_changes(unused)}\n"
            "Raise --steps to train on with them, or choose another --save-folder for a new run."
        )


def warn_of_a_jump_in_the_rate(old: BaseRunConfig, new: BaseRunConfig, step: int) -> None:
    """A schedule spans the run's duration, so another duration moves the rate without any change to its own keys."""
    module, before, after = new.train_module, old.trainer.max_duration, new.trainer.max_duration
    if module.scheduler is None or before == after:
        return
    message = f"The learning-rate schedule now spans {after.value:,} {after.unit}, not {before.value:,} {before.unit}"
    if before.unit == after.unit == DurationUnit.steps:
        peak = getattr(module.optim, "lr", 0.0)
        was = float(module.scheduler.get_lr(peak, min(step + 1, before.value), before.value))
        now = float(module.scheduler.get_lr(peak, step + 1, after.value))
        if was == now:
            return
        message += f", so the rate at step {step + 1:,} jumps from {was:.3g} to {now:.3g}"
    log.warning(f"{message}. To train on at a rate of your choice, set train_module.scheduler=null and optim.lr.")

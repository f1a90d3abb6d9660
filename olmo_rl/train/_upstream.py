"""The private names of OLMo-core's Trainer that this layer uses. A test fails when they move."""

from collections.abc import Callable
from typing import Any

from olmo_core.train import ReduceType, Trainer
from olmo_core.train.callbacks import CheckpointerCallback

Recorded = dict[int, dict[str, tuple[float, ReduceType | None]]]
"""Metrics by step and name, each with the way to reduce it."""


def replace_metric_exchange(trainer: Trainer, exchange: Callable[[Recorded], dict[int, dict[str, float]]]) -> None:
    """Makes every flush call `exchange`, also when this rank has recorded nothing."""

    def log_metrics() -> None:
        by_step, trainer._metrics = trainer._metrics, {}
        recorded = {
            step: {name: (value.item(), trainer._metrics_reduce_type.get(name)) for name, value in [*metrics.items()]}
            for step, metrics in by_step.items()
        }
        trainer._check_and_pass_on_metrics(exchange(recorded))

    patched: Any = trainer
    patched._log_metrics = log_metrics


def flush_metrics(trainer: Trainer) -> None:
    trainer._log_metrics()


def cancel_reason(trainer: Trainer) -> str | None:
    """Set as soon as this rank gets a signal; `is_canceled` waits for the end of a step."""
    return trainer._cancel_reason


def adopt_checkpoints(callback: CheckpointerCallback, paths: list[str], latest_step: int) -> None:
    """A resumed checkpointer would otherwise save its first step again, and never remove what earlier runs saved."""
    callback._checkpoints[:0] = [path for path in paths if path not in callback._ephemeral_checkpoints]
    callback._latest_checkpoint_step = latest_step


def remove_surplus_checkpoints(callback: CheckpointerCallback) -> None:
    """It removes them at the next step, and the last save has none."""
    callback._remove_old_checkpoints()

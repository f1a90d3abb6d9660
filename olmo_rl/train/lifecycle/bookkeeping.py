"""Keeps the stock Trainer's collectives in step on all ranks, whatever each rank records, skips or is told."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

import torch
from olmo_core.train import ReduceType, StepSkipRange
from olmo_core.train.callbacks import (
    Callback,
    CheckpointerCallback,
)

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.watchdog import Watchdog
from olmo_rl.train import _upstream

log = logging.getLogger(__name__)

_REDUCERS: dict[ReduceType, Callable[[list[float]], float]] = {
    ReduceType.mean: fmean,
    ReduceType.sum: sum,
    ReduceType.max: max,
    ReduceType.l2_norm: lambda values: math.hypot(*values),
}


def reduce_by_name(by_rank: list[_upstream.Recorded], own_rank: int) -> dict[int, dict[str, float]]:
    """Reduces each metric over the ranks that recorded it. One that is not to be reduced keeps this rank's value."""
    values: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
    reduce_types: dict[tuple[int, str], ReduceType | None] = {}
    for rank, recorded in enumerate(by_rank):
        for step, metrics in recorded.items():
            for name, (value, reduce_type) in metrics.items():
                values[step, name][rank] = value
                reduce_types.setdefault((step, name), reduce_type)
    reduced: dict[int, dict[str, float]] = defaultdict(dict)
    for (step, name), of_rank in values.items():
        if (reduce_type := reduce_types[step, name]) is None:
            reduced[step][name] = of_rank.get(own_rank, of_rank[min(of_rank)])
        else:
            reduced[step][name] = _REDUCERS[reduce_type](list(of_rank.values()))
    return reduced


@dataclass
class BookkeepingCallback(Callback):
    """Exchanges metrics by name, agrees on skipped steps, and tells the watchdog where the run is."""

    priority: ClassVar[int] = -100  # Late, to see what the other callbacks did.

    control: ControlGroup
    watchdog: Watchdog

    def post_attach(self) -> None:
        _upstream.replace_metric_exchange(self.trainer, self._exchange)

    def _exchange(self, recorded: _upstream.Recorded) -> dict[int, dict[str, float]]:
        self.watchdog.mark("exchanging metrics")
        by_rank = self.control.gather(recorded)
        self.watchdog.mark("logging metrics or saving")
        return reduce_by_name(by_rank, self.control.rank)

    def pre_load_batch(self) -> None:
        self.watchdog.mark("loading a batch")
        if self.trainer.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")  # The Trainer warns of each sync, and each pack has one.
        own = {(skip.start, skip.stop) for skip in self.trainer.steps_to_skip or []}
        if (agreed := set().union(*self.control.gather(own))) != own:
            log.warning(f"Skipping the steps that other ranks skip: {sorted(agreed - own)}.")
            self.trainer.steps_to_skip = [StepSkipRange(*bounds) for bounds in sorted(agreed)]

    def post_train(self) -> None:
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, CheckpointerCallback):
                _upstream.remove_surplus_checkpoints(callback)

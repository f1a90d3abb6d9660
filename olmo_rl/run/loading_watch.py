"""The watchdog over the start of a run, before its train module has one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from olmo_core.train.callbacks import Callback

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.watchdog import TRAINING_SETTING, Watchdog
from olmo_rl.errors import RunError, UsageError
from olmo_rl.run.process import join_ranks
from olmo_rl.train.lifecycle.run_folder import RunFolderCallback


@dataclass
class LoadingWatch(Callback):
    """Attached to the Trainer, it hands over to the train module's watchdog."""

    priority: ClassVar[int] = RunFolderCallback.priority - 1  # Just after that watchdog has started.

    control: ControlGroup
    watchdog: Watchdog
    handed_over: bool = False

    def pre_train(self) -> None:
        self.handed_over = True
        self.watchdog.stop()


@contextlib.contextmanager
def watching_the_start(timeout: float, setting: str = TRAINING_SETTING) -> Iterator[LoadingWatch]:
    """Joins the ranks, and ends them all if one fails, freezes or gets stuck before training starts."""
    alone = Watchdog(None, timeout, loading=True, setting=setting)
    alone.start("waiting for the other ranks to start")
    try:
        join_ranks()
        control = ControlGroup()
        watch = LoadingWatch(control, Watchdog(control, timeout, loading=True, setting=setting))
        watch.watchdog.start("loading the data and the model")
    finally:
        alone.stop()
    try:
        yield watch
    except Exception as error:
        if watch.handed_over or control.size == 1:
            raise
        elsewhere = watch.watchdog.report(error)
        # Most mistakes are found by every rank, and each should then exit as for a mistake.
        if elsewhere is None or isinstance(error, UsageError):
            raise
        raise RunError(elsewhere) from error
    finally:
        watch.watchdog.stop()

"""The one place that knows why a run ends, and that keeps the ranks together while rank 0 waits for rollouts."""

import contextlib
import dataclasses
import enum
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from olmo_core.train.callbacks import Callback

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.watchdog import Watchdog, tell_torchrun
from olmo_rl.errors import RunError, UsageError
from olmo_rl.rollout.filtering import NothingToLearn
from olmo_rl.store.ending import Ending, Outcome, write_ending
from olmo_rl.train import _upstream
from olmo_rl.train.lifecycle.signals import SignalHandlers

T = TypeVar("T")

MAX_SKIPPED_UPDATES = 8
"""A run fails when this many updates in a row are skipped."""


class Order(enum.StrEnum):
    """What rank 0 tells the other ranks while it works alone."""

    WAIT = "wait"
    PUBLISH = "publish"
    """A restarted engine needs the weights, and gathering them takes every rank."""
    DONE = "done"


class _Interrupted(Exception):
    """Unwinds rank 0's work, once every rank knows that the run must stop."""


@dataclass
class Supervisor(Callback):
    """Holds the run's `Ending`, which is the same on every rank, and stores it in the run folder."""

    priority: ClassVar[int] = -200  # Last: its `close` raises the run's failure, once all else is saved and closed.

    control: ControlGroup
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self.early_ending: Ending | None = None
        """Why no further step will be taken, if the run has met a reason before its last one."""
        self.is_closed = False
        self.signals = SignalHandlers()
        self._has_started = self._has_raised = self._is_out_of_step = False
        self._error_to_raise: str | None = None
        self._phase = ""
        self._publish: Callable[[], None] = lambda: None
        self._updates = {"taken": 0, "skipped": 0, "skipped_in_a_row": 0}

    @property
    def ending(self) -> Ending:
        """How the run has ended, or would if it stopped now."""
        ending = self.early_ending
        if ending is None:
            is_cut_short = self.trainer.is_canceled and self.step < (self.trainer.max_steps or 0)
            if is_cut_short:
                ending = Ending(Outcome.INTERRUPTED, self.step, _upstream.cancel_reason(self.trainer) or "")
            elif 2 * self._updates["skipped_in_a_row"] > self._updates["taken"]:
                ending = self._skipped_too_many()  # A short run never reaches the limit.
            else:
                ending = Ending(Outcome.FINISHED, self.step)
        return dataclasses.replace(ending, skipped_updates=self._updates["skipped"])

    def begin(self) -> None:
        """Runs first in `pre_train`, once the run holds its folder."""
        self._has_started = True
        self.watchdog.before_exit = lambda cause: self._store(Ending(Outcome.FAILED, self.step, cause))
        self.signals.on_hangup(self.trainer.cancel_run)
        self._store(Ending(Outcome.RUNNING, self.step))

    def end(self, ending: Ending) -> None:
        """All ranks call it together. The run saves, and stops before its next step."""
        if self.early_ending is None or ending.is_worse_than(self.early_ending):
            self.early_ending = ending

    def count_update(self, skipped: bool) -> None:
        counts = self._updates
        counts["taken"] += 1
        counts["skipped"] += skipped
        counts["skipped_in_a_row"] = counts["skipped_in_a_row"] + 1 if skipped else 0
        if counts["skipped_in_a_row"] >= MAX_SKIPPED_UPDATES:
            self.end(self._skipped_too_many())
            self.trainer.cancel_run("too many updates were skipped")

    def run_on_rank_0(self, phase: str, work: Callable[[], T], publish: Callable[[], None]) -> T | None:
        """All ranks call it. Rank 0 does the work, which calls `keep_in_touch` while it waits, and gets its result.

        So no collective times out however long the work takes, a signal to any rank is heard at once, and every rank
        can `publish` weights on the way. If the work fails or is interrupted, `early_ending` says so on every rank.
        """
        self._phase, self._publish = phase, publish
        if self.control.rank != 0:
            with contextlib.suppress(_Interrupted):
                while self._exchange() != Order.DONE:
                    pass
            return None
        try:
            result = work()
        except _Interrupted:
            return None
        except Exception as error:
            if self._is_out_of_step:
                raise
            self._exchange(Order.DONE, _explain(error))
            return None
        self._exchange(Order.DONE)
        return result

    def keep_in_touch(self, needs_weights: bool) -> None:
        """The `on_wait` of rank 0's `RolloutService`."""
        self._exchange(Order.PUBLISH if needs_weights else Order.WAIT)

    def _exchange(self, order: Order = Order.WAIT, cause: tuple[Outcome, str] | None = None) -> Order:
        """One round of the ranks' loop. Rank 0's order and cause count, and any rank's request to stop."""
        self.watchdog.mark(self._phase)
        self._is_out_of_step = True  # An error in a collective leaves the ranks with no way to agree on an ending.
        own: dict[str, Any] = {"order": order, "cause": cause, "stop": _upstream.cancel_reason(self.trainer)}
        posts = self.control.gather(own)
        order, cause = Order(posts[0]["order"]), posts[0]["cause"]
        # Finished work stands, since a batch that was taken must be trained on. The Trainer then stops the run.
        requests = [post["stop"] for post in posts if post["stop"] and order != Order.DONE]
        if order == Order.PUBLISH and not requests:
            self._publish()
        self._is_out_of_step = False

        if cause is not None:
            self.end(Ending(Outcome(cause[0]), self.step, cause[1]))
        if requests:
            self.end(Ending(Outcome.INTERRUPTED, self.step, requests[0]))
            raise _Interrupted
        return order

    def note_error(self, error: BaseException) -> None:
        """The Trainer is unwinding from an exception, so no collective may follow."""
        self._has_raised = True
        # A rank that fails only because its peer did ends with the peer's cause.
        self._error_to_raise = self.watchdog.report(error)
        self.early_ending = Ending(Outcome.FAILED, self.step, self._error_to_raise or _explain(error)[1])
        with contextlib.suppress(RunError):  # The error may be a full disk.
            self._store(self.ending)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._updates)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._updates.update(state_dict)

    def store_ending(self) -> None:
        """Runs after the final save, while the run still holds its folder."""
        if not self._has_raised:
            self._store(self.ending)

    def close(self) -> None:
        self.is_closed = True
        if not self._has_raised:
            self.control.gather(None)  # A rank that left first would look dead to one that is still closing engines.
            if self.ending.outcome == Outcome.FAILED:
                self._error_to_raise = self.ending.reason
        self.watchdog.stop()
        self.signals.restore()
        if self._error_to_raise is not None:
            tell_torchrun(self._error_to_raise)
            raise RunError(self._error_to_raise)

    def _store(self, ending: Ending) -> None:
        # A run that is refused before it starts leaves the folder's ending as it was.
        if self._has_started and self.control.rank == 0:
            write_ending(Path(self.trainer.save_folder), ending)

    def _skipped_too_many(self) -> Ending:
        return Ending(
            Outcome.FAILED,
            self.step,
            f"The last {self._updates['skipped_in_a_row']} of the run's {self._updates['taken']} updates were skipped, "
            "because their loss or gradient is not finite. Look for huge rewards, or lower the learning rate and "
            "start from an earlier checkpoint.",
        )


def _explain(error: BaseException) -> tuple[Outcome, str]:
    if isinstance(error, NothingToLearn) and error.solved:
        return Outcome.SOLVED, str(error)
    if isinstance(error, RunError | UsageError):
        return Outcome.FAILED, str(error)
    return Outcome.FAILED, "".join(traceback.format_exception(error)).rstrip()

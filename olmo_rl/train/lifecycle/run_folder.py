"""The start and the end of a run in its folder, and `metrics.jsonl` in between."""

from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.train.callbacks import Callback, CheckpointerCallback

from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import MetricsWriter
from olmo_rl.train import _upstream
from olmo_rl.train.lifecycle.supervisor import Supervisor


@dataclass
class RunFolderCallback(Callback):
    priority: ClassVar[int] = 100  # First, so that the others find the folder in order and the watchdog awake.

    supervisor: Supervisor

    def post_attach(self) -> None:
        self._folder = RunFolder(self.trainer.save_folder)
        self._lock = self._folder.lock() if self.supervisor.control.rank == 0 else None
        self._metrics: MetricsWriter | None = None

    def pre_train(self) -> None:
        self.supervisor.watchdog.start()
        if self.supervisor.control.rank == 0:
            self._folder.roll_back(self.step)
            self._metrics = MetricsWriter(self._folder.metrics, self.step)
        self.supervisor.begin()
        self._saved_steps = self.supervisor.control.broadcast(self._folder.checkpoint_steps())

    def adopt_checkpoints(self) -> None:
        """Called after the checkpointer's own `pre_train`, which finds the ephemeral ones."""
        paths = [str(self._folder.checkpoint(step)) for step in self._saved_steps]
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, CheckpointerCallback):
                _upstream.adopt_checkpoints(callback, paths, max(self._saved_steps, default=-1))

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._metrics is not None:
            self._metrics.write(step, metrics)

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.supervisor.watchdog.mark("running callbacks before a step")

    def post_step(self) -> None:
        self.supervisor.watchdog.mark("running callbacks after a step")

    def post_train(self) -> None:
        self.supervisor.signals.hold()

    def on_error(self, exc: BaseException) -> None:
        self.supervisor.note_error(exc)

    def close(self) -> None:
        self.supervisor.store_ending()
        if self._lock is not None:
            self._lock.release()

"""Writing a checkpoint's tensors: at once, or from a copy in host memory while training goes on."""

import json
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from olmo_core.distributed.checkpoint import save_state_dict
from olmo_core.distributed.utils import get_local_tensor
from olmo_core.train import Checkpointer
from olmo_core.train.callbacks import Callback
from olmo_core.train.checkpoint import CheckpointMetadata
from torch.distributed.checkpoint.api import CheckpointException

from olmo_rl import metric_names
from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import RunError
from olmo_rl.store.files import explaining_write_errors, write_error
from olmo_rl.store.integrity import write_checksums


def write_tensors(
    folder: Path, state: dict[str, Any], control: ControlGroup, group: dist.ProcessGroup | None, threads: int | None
) -> None:
    """Fills a checkpoint's `model_and_optim`, and then checksums the whole checkpoint. All ranks call it."""
    try:
        save_state_dict(folder, state, process_group=group, thread_count=threads)
    except CheckpointException as error:
        # Between ranks, only the text of the first error survives.
        if cause := re.search(r"\[Errno (\d+)\] (.*)", str(error)):
            raise write_error(folder, OSError(int(cause[1]), cause[2])) from error
        raise
    write_checksums(folder.parent, control)


class HostCopy:
    """A rank's shards as they were at one step. Its memory is used again, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    @torch.no_grad()
    def take(self, state: Mapping[str, Any]) -> None:
        self.state = _copy(state, self.state)


def _copy(value: Any, earlier: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copy(item, (earlier or {}).get(name)) for name, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    if earlier is None:
        return value.detach().to("cpu", copy=True)
    get_local_tensor(earlier).copy_(get_local_tensor(value))
    return earlier


class _AgreedFuture(Future[None]):
    """Ends on the main thread, at the same call on every rank, so that what follows a save stays in step.

    The stock checkpointer callback calls `done` and `result` at the same points on all ranks, and they are collective.
    """

    def __init__(self, control: ControlGroup) -> None:
        super().__init__()
        self._control = control
        self.written = threading.Event()
        self.failure: str | None = None

    def done(self) -> bool:
        if not super().done():
            posts = self._control.gather([self.written.is_set(), self.failure])
            failures = [failure for _, failure in posts if failure is not None]
            if failures:
                self.set_exception(RunError(failures[0]))
            elif all(is_written for is_written, _ in posts):
                self.set_result(None)
        return super().done()

    def result(self, timeout: float | None = None) -> None:
        while not self.done():
            # Never for long, since another rank's failure may be what holds up this one's thread.
            if self.written.wait(0.1):
                time.sleep(0.01)
        return super().result()


class BackgroundCheckpointer(Checkpointer):
    """OLMo-core's checkpointer, with a `save_async` that serves our train modules.

    All that belongs to the step, the ledger too, is written or copied before `save_async` returns. The thread then
    fills `stepN-tmp`, and only after every rank has succeeded does it become a checkpoint, as in a plain save.
    """

    def __init__(self, stock: Checkpointer, control: ControlGroup) -> None:
        super().__init__(**{field.name: getattr(stock, field.name) for field in fields(stock) if field.init})
        self._control = control
        self._threads_control = ControlGroup()  # The thread's collectives must never meet the main thread's.
        self._host_copy = HostCopy()
        self.pending: Future[None] | None = None

    def save_async(self, dir: Any, train_module: Any, train_state: dict[str, Any], ephemeral: bool = False) -> Future:
        started = time.perf_counter()
        checkpoint = Path(dir)
        draft = checkpoint.with_name(f"{checkpoint.name}-tmp")
        with explaining_write_errors(draft):
            (draft / "train").mkdir(parents=True, exist_ok=True)
            with (draft / "train" / f"rank{self._control.rank}.pt").open("wb") as file:
                torch.save(train_state, file)
        train_module.save_state_dict_direct(draft / "model_and_optim", host_copy=self._host_copy)

        future = self.pending = _AgreedFuture(self._control)
        arguments = (draft, checkpoint, ephemeral, future)
        threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True).start()
        train_module.record_metrics({metric_names.TIME_SAVING: time.perf_counter() - started})
        return future

    def _write(self, draft: Path, checkpoint: Path, ephemeral: bool, future: _AgreedFuture) -> None:
        try:
            tensors, state = draft / "model_and_optim", self._host_copy.state
            write_tensors(tensors, state, self._threads_control, self.process_group, self.save_thread_count)
            if self._control.rank == 0:
                metadata = json.dumps(CheckpointMetadata(ephemeral=ephemeral).as_dict(json_safe=True))
                with explaining_write_errors(checkpoint):
                    draft.replace(checkpoint)
                    self.write_file(checkpoint, self.METADATA_FNAME, metadata)
        except BaseException as error:  # torch's CheckpointException is no Exception.
            future.failure = str(error) if isinstance(error, RunError) else f"Saving {checkpoint} failed: {error!r}"
        finally:
            future.written.set()


@dataclass
class AwaitSaveCallback(Callback):
    """The run's end writes the last checkpoint's ledger again, so that checkpoint must be there first."""

    priority: ClassVar[int] = 60  # Ahead of the data loader's callback.

    checkpointer: BackgroundCheckpointer

    def post_train(self) -> None:
        if self.checkpointer.pending is not None:
            self.checkpointer.pending.result()

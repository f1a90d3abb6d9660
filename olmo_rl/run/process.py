"""Getting this process ready to train: ranks, threads, memory and logs."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import init_distributed

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def join_ranks() -> int:
    """Joins torchrun's process group, if there is one. Returns this rank."""
    if "WORLD_SIZE" in os.environ and not dist.is_initialized():
        # The watchdog ends a stuck run, and explains it; this timeout only has to be later.
        init_distributed("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(hours=2))
    return dist.get_rank() if dist.is_initialized() else 0


def tune_cpu(threads: int) -> None:
    torch.set_num_threads(threads)
    if sys.platform == "linux" and not torch.cuda.is_available():
        # glibc returns each large tensor to the kernel, and the next step pays page faults to get it back.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


@contextlib.contextmanager
def logging_to(file: Path, rank: int) -> Iterator[None]:
    """Every library's messages go to the file. Only our own warnings reach standard error."""
    to_file = logging.FileHandler(file, encoding="utf-8", errors="replace")
    to_file.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(name)s: %(message)s"))
    to_file.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    to_terminal = _CurrentStderr(logging.WARNING if rank == 0 else logging.ERROR)
    root, own, transformers = (logging.getLogger(name) for name in ("", "olmo_rl", "transformers"))
    level, library_handlers, propagates = root.level, transformers.handlers, transformers.propagate
    root.setLevel(logging.INFO)
    root.addHandler(to_file)
    own.addHandler(to_terminal)
    transformers.handlers, transformers.propagate = [], True
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        transformers.handlers, transformers.propagate = library_handlers, propagates
        own.removeHandler(to_terminal)
        root.removeHandler(to_file)
        root.setLevel(level)
        with contextlib.suppress(OSError):
            to_file.close()


class _CurrentStderr(logging.Handler):
    """Looks standard error up for each message, since the live view replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)

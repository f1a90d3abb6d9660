"""Getting this process ready to train: ranks, threads and memory."""

import contextlib
import ctypes
import os
import sys
from datetime import timedelta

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

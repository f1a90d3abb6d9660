"""Sharing cores: with the learner, by taking turns, and with other programs.

Between two operations GNU OpenMP's workers spin for milliseconds, which is fastest while each has a core to itself.
While a process has more workers than there are cores, even idle ones, they sleep instead. That rule is the only way to
change their habit once torch is imported, and both halves of this file rest on it.
"""

import ctypes
import os
import sys
import threading
import time
from typing import Any

import psutil

_OMP_PAUSE_SOFT = 1
_LOOK_SECONDS = 0.2
_CROWDED_CORES = 0.3
"""How much more than the cores that we leave free other programs must use."""


def release_cpu_threads() -> None:
    """Ends the calling thread's OpenMP workers until its next operation. Call it before another thread takes over.

    Otherwise the two threads' workers are too many, and each operation pays to wake its own.
    """
    if pause := _openmp("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


class CrowdingWatch:
    """Makes this process's OpenMP workers sleep, and not spin, for as long as other programs want their cores.

    A worker that spins for one that has lost its core wastes the very time that the other needs. The number of workers
    stays the same, and so does every result.
    """

    def __init__(self, threads: int) -> None:
        self.is_crowded = False
        self._threads = threads
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="olmo-rl-crowding", daemon=True)

    def start(self) -> None:
        user_has_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
        if self._threads > 1 and not user_has_chosen and _openmp("GOMP_parallel") and _openmp("omp_pause_resource_all"):
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def _watch(self) -> None:
        cores = os.sched_getaffinity(0)
        spare_cores = max(0, len(cores) - self._threads)
        used, then = _seconds_used_by_others(cores), time.monotonic()
        while not self._stop.wait(_LOOK_SECONDS):
            used_before, before = used, then
            used, then = _seconds_used_by_others(cores), time.monotonic()
            is_crowded = (used - used_before) / (then - before) > spare_cores + _CROWDED_CORES
            if is_crowded and not self.is_crowded:
                _start_idle_workers(len(cores) + 1)
            elif self.is_crowded and not is_crowded:
                release_cpu_threads()
            self.is_crowded = is_crowded
        release_cpu_threads()


def _start_idle_workers(count: int) -> None:
    """A parallel region that does nothing. Its workers stay, asleep, until the calling thread releases them."""
    _openmp("GOMP_parallel")(ctypes.CDLL(None).getpid, None, count, 0)


def _seconds_used_by_others(cores: set[int]) -> float:
    busy = 0.0
    for core, times in enumerate(psutil.cpu_times(percpu=True)):
        if core in cores:
            busy += times.user + times.system + times.nice
    return busy - time.process_time()


def _openmp(name: str) -> Any:
    """A function of the OpenMP that torch has loaded, or None."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None

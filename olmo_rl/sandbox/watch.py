"""The limits of one run. They count CPU time and time asleep, but not time in the queue, so load changes no verdict."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import psutil

from olmo_rl.sandbox import scratch
from olmo_rl.sandbox.fork_server import ForkServer, SandboxError

POLL_SECONDS = 0.05
MAX_THREADS = 64
_STARVED_AFTER = 50
"""A run that takes this many times its CPU limit is given up: the machine is to blame."""

Excess = Literal["time", "output", "files", "threads"]


@dataclass(frozen=True)
class Limits:
    cpu_seconds: float = 10.0
    """It may also sleep for this long, or for a second if that is more."""
    memory_mb: int = 1024
    output_bytes: int = 1 << 20


class Watch:
    """Looks at the children of some fork servers, which share the limits. Most runs end before its first look."""

    def __init__(self, servers: Sequence[ForkServer], limits: Limits) -> None:
        self._servers, self._limits = servers, limits
        self._next_look = time.monotonic() + POLL_SECONDS
        self._looks = 0
        self._asleep = 0.0
        self._cpu_seconds: dict[int, float] = {}
        self._first_cpu_seconds: dict[int, float] = {}

    def excess(self) -> Excess | None:
        """Call it at least every POLL_SECONDS."""
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + 0.9 * POLL_SECONDS
        self._looks += 1
        is_active = False
        for server in self._servers:
            if scratch.is_overfull(server.folder):
                return "files"
            try:
                process = psutil.Process(server.wait_for_child())
                if process.num_threads() > MAX_THREADS:
                    return "threads"
                is_active |= self._has_computed(process) or _wants_to_run(process)
            except psutil.NoSuchProcess:
                continue
        if not is_active:
            self._asleep += POLL_SECONDS

        seconds = self._limits.cpu_seconds
        used = sum(self._cpu_seconds.values()) - sum(self._first_cpu_seconds.values())
        if used > seconds or self._asleep > max(seconds, 1):
            return "time"
        if self._looks * POLL_SECONDS > _STARVED_AFTER * max(seconds, 1):
            raise SandboxError("A program got almost no CPU time. The machine is overloaded.")
        return None

    def _has_computed(self, process: psutil.Process) -> bool:
        """Since the last look, and for more than it takes to wake up and sleep again."""
        now = sum(process.cpu_times()[:2])
        self._first_cpu_seconds.setdefault(process.pid, now)  # The tests' process may have run earlier tests.
        before = self._cpu_seconds.get(process.pid, now)
        self._cpu_seconds[process.pid] = now
        return now - before > POLL_SECONDS / 2


def _wants_to_run(process: psutil.Process) -> bool:
    threads = [psutil.Process(thread.id) for thread in process.threads()] if sys.platform == "linux" else [process]
    statuses = {thread.status() for thread in threads}
    if psutil.STATUS_STOPPED in statuses:
        raise SandboxError("A program was stopped from outside.")
    return not statuses.isdisjoint({psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})

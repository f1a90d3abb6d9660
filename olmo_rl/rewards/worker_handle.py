"""The scorer's end of one verifier process: it sends a job, watches the journal, and says why a job is unfinished."""

import asyncio
import enum
import json
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from olmo_rl.errors import RunError
from olmo_rl.processes.child import Child
from olmo_rl.rewards.worker import LOADING

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PATIENCE = 10
"""A limit on CPU time, or on time spent waiting, also ends a job that takes this many times as long in all."""
_JOURNAL_SIZE = 1 << 16
_LOADING_ENTRY = json.dumps(LOADING).encode() + b"\n"


class Interruption(enum.Enum):
    TIMEOUT = "the sample used up its time"
    LOAD_TIMEOUT = "loading used up its time"
    DIED = "the process died"
    STALLED = "the process was stopped, or got no turn to run"


class Limits(NamedTuple):
    timeout: float
    load_timeout: float
    counts_cpu: bool = False
    """Whether `timeout` is CPU time, so that a loaded machine does not change a verdict."""
    is_setup: bool = False


class WorkerHandle:
    def __init__(self) -> None:
        self._read = 0
        try:
            self._journal = _open_journal()
            self._socket, theirs = socket.socketpair()
            descriptors = (theirs.fileno(), self._journal.fileno())
            with theirs:
                self._child = Child(
                    "olmo_rl.rewards.worker",
                    arguments=[str(descriptor) for descriptor in descriptors],
                    descriptors=descriptors,
                    variables=ONE_THREAD,
                    to_log=False,
                )
        except OSError as error:
            raise RunError(f"A verifier process could not start: {error}. Is there room in TMPDIR?") from None
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

    @property
    def pid(self) -> int:
        return self._child.pid

    async def ask(self, message: Any, limits: Limits) -> tuple[list[Any], Interruption | None]:
        """The journal of one job, and why it is unfinished, if so."""
        loop = asyncio.get_running_loop()
        journal = self._journal.fileno()
        if self._read > _JOURNAL_SIZE:
            os.ftruncate(journal, 0)
            self._read = os.lseek(journal, 0, os.SEEK_SET)  # the worker shares this position
        watch = _Watch(self._child, journal, self._read, limits, self.stop)
        try:
            await loop.sock_sendall(self._socket, pickle.dumps(message))
            finished = await loop.sock_recv(self._socket, 1)
        except ConnectionError:
            finished = b""
        finally:
            watch.cancel()
        written = os.pread(journal, os.fstat(journal).st_size - self._read, self._read)
        self._read += len(written)
        entries = json.loads(b"[" + written.rpartition(b"\n")[0].replace(b"\n", b",") + b"]")
        return entries, watch.interruption or (None if finished else Interruption.DIED)

    def stop(self) -> None:
        """Asks for its end, and wakes whoever waits for its answer."""
        self._child.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Returns once it has gone, with all that it started."""
        if not self._journal.closed:
            self._child.end()
            self._socket.close()
            self._journal.close()


def _open_journal() -> Any:
    if sys.platform == "linux":  # In memory, where a full TMPDIR cannot cost a verdict.
        return open(os.memfd_create("journal"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class _Watch:
    """Ends a job whose journal has stood still for too long.

    It counts its own checks, and reads no clock, which forgives the time for which this process was itself held up.
    """

    def __init__(self, child: Child, journal: int, start: int, limits: Limits, stop: Callable[[], None]) -> None:
        self.interruption: Interruption | None = None
        self._child, self._journal, self._start, self._limits, self._stop = child, journal, start, limits, stop
        self._interval = min(1.0, limits.timeout / 5, limits.load_timeout / 5)
        self._size = start
        self._cpu_seconds: float | None = None
        # Since the last entry: seconds in all, on the CPU, and waiting for something else than the CPU.
        self._elapsed = self._computed = self._waited = 0.0
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._check)

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        try:
            self.interruption = self._find_interruption()
        except psutil.NoSuchProcess:  # A child that it forked may hold the socket open.
            self.interruption = Interruption.DIED
        if self.interruption:
            self._stop()
        else:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._check)

    def _find_interruption(self) -> Interruption | None:
        process = psutil.Process(self._child.pid)
        status, cpu_seconds = process.status(), sum(process.cpu_times()[:2])
        if status == psutil.STATUS_STOPPED:
            return Interruption.STALLED
        used = 0.0 if self._cpu_seconds is None else cpu_seconds - self._cpu_seconds
        self._cpu_seconds = cpu_seconds
        size = os.fstat(self._journal).st_size
        if size != self._size:
            self._size = size
            self._elapsed = self._computed = self._waited = 0.0
            return None
        self._elapsed += self._interval
        self._computed += used
        if status != psutil.STATUS_RUNNING and used < self._interval / 20:
            self._waited += self._interval

        limits = self._limits
        if limits.is_setup or os.pread(self._journal, 16, max(0, size - 16)).endswith(_LOADING_ENTRY):
            if self._waited >= limits.load_timeout or self._elapsed >= PATIENCE * limits.load_timeout:
                return Interruption.LOAD_TIMEOUT
            return None
        has_begun = size > self._start
        if has_begun and (self._computed if limits.counts_cpu else self._elapsed) >= limits.timeout:
            return Interruption.TIMEOUT
        return Interruption.STALLED if self._elapsed >= PATIENCE * max(limits.timeout, 1) else None

"""Verifier processes that can be killed. A hang or a crash costs the one sample that the worker was on."""

import asyncio
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from olmo_rl.errors import RunError, UsageError
from olmo_rl.rewards.worker import LOADING

LOAD_TIMEOUT = 600.0
"""Seconds for starting or importing, which the limit for a sample does not count."""
_CHECKS = 5
_ATTEMPTS = 5
_JOURNAL_SIZE = 1 << 16
_LOADING_ENTRY = json.dumps(LOADING).encode() + b"\n"
_PACKAGE_ROOT = str(Path(__file__).parents[2])


class Failure(NamedTuple):
    fault: Literal["timeout", "crash", "error"]
    detail: str
    verifier: str | None = None
    fatal: bool = False


Outcome = list[float] | Failure
"""A sample's score from each verifier, or why it has none."""


class _Worker:
    def __init__(self) -> None:
        self._journal = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._read = 0
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        descriptors = (theirs.fileno(), self._journal.fileno())
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "olmo_rl.rewards.worker", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=2,  # what a verifier prints is a message, not data
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C must leave the run time to score what it has
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _PACKAGE_ROOT])),
                    "OMP_NUM_THREADS": "1",
                    "OPENBLAS_NUM_THREADS": "1",
                },
            )

    async def ask(self, message: Any, timeout: float) -> tuple[list[Any], Failure | None]:
        """The journal of one job, and why it is unfinished, if so. `timeout` is the most time between two entries."""
        loop = asyncio.get_running_loop()
        journal = self._journal.fileno()
        if self._read > _JOURNAL_SIZE:
            os.ftruncate(journal, 0)
            self._read = os.lseek(journal, 0, os.SEEK_SET)  # the worker shares this position
        seen, idle, timed_out = self._read, 0, False
        timer: asyncio.TimerHandle

        def check() -> None:
            # Counting checks, not reading a clock, forgives the time for which this process was itself held up.
            nonlocal seen, idle, timed_out, timer
            size = os.fstat(journal).st_size
            seen, idle = size, idle + 1 if size == seen else 0
            loading = size == self._read or os.pread(journal, 16, max(0, size - 16)).endswith(_LOADING_ENTRY)
            if idle >= _CHECKS * (max(1, LOAD_TIMEOUT / timeout) if loading else 1):
                timed_out = True
            if timed_out or self.process.poll() is not None:  # a child that it forked may hold the socket open
                self.stop()
            else:
                timer = loop.call_later(timeout / _CHECKS, check)

        timer = loop.call_later(timeout / _CHECKS, check)
        try:
            await loop.sock_sendall(self._socket, pickle.dumps(message))
            finished = await loop.sock_recv(self._socket, 1)
        except ConnectionError:
            finished = b""
        finally:
            timer.cancel()
        written = os.pread(journal, os.fstat(journal).st_size - self._read, self._read)
        self._read += len(written)
        entries = json.loads(b"[" + written.rpartition(b"\n")[0].replace(b"\n", b",") + b"]")
        if timed_out:
            return entries, Failure("timeout", f"It took more than {timeout:g} s.")
        return entries, None if finished else Failure("crash", "Its process died, or ran out of memory.")

    def stop(self) -> None:
        """Kills it and its children, and wakes whoever waits for its answer."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if not self._journal.closed:
            self.stop()
            self.process.communicate()
            self._socket.close()
            self._journal.close()


class VerifierPool:
    """Runs named verifiers on groups of samples. A worker is added only when all the others are busy."""

    def __init__(self, implementations: Mapping[str, str], *, workers: int, timeout: float, memory_mb: int) -> None:
        self._setup = ([os.path.abspath(path) for path in sys.path], dict(implementations), memory_mb)
        self._timeout = timeout
        self._slots = asyncio.Semaphore(workers)
        self._idle: list[_Worker] = []
        self._workers: set[_Worker] = set()
        self._closed = False

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    async def start(self) -> None:
        """Starts one worker, which shows that every verifier loads."""
        async with self._slots:
            self._idle.append(self._idle.pop() if self._idle else await self._start_worker())

    async def run(
        self, names: Sequence[str], truths: Sequence[Any], messages: Any, samples: Sequence[tuple[str, bool]]
    ) -> list[Outcome]:
        """An outcome for each (text, truncated), from these verifiers, each with its own ground truth."""
        outcomes: list[Outcome] = []
        async with self._slots:
            untaken = 0
            while len(outcomes) < len(samples):
                was_idle = bool(self._idle)
                worker = self._idle.pop() if was_idle else await self._start_worker()
                entries, failure = await self._ask(worker, (names, truths, messages, samples[len(outcomes) :]))
                for entry in entries:
                    if isinstance(entry, list):
                        outcomes.append(entry)
                    elif isinstance(entry, dict):
                        outcomes.append(Failure("error", entry["error"], entry["verifier"], "fatal" in entry))
                if failure is None:
                    self._idle.append(worker)
                elif entries and len(outcomes) < len(samples):
                    outcomes.append(failure)
                elif not was_idle and (untaken := untaken + 1) == _ATTEMPTS:
                    raise RunError(
                        f"{_ATTEMPTS} verifier processes failed before they began their work. {failure.detail}"
                    )
        return outcomes

    async def _start_worker(self) -> _Worker:
        for _ in range(_ATTEMPTS):
            if self._closed:
                raise RunError("The verifier pool is closed.")
            worker = _Worker()
            self._workers.add(worker)
            problems, failure = await self._ask(worker, self._setup)
            if problems:
                self._discard(worker)
                raise UsageError(f"The verifier '{problems[0]['verifier']}' did not load. {problems[0]['error']}")
            if failure is None:
                return worker
            if failure.fault == "timeout":
                raise RunError(f"The verifiers did not load in {LOAD_TIMEOUT:g} s.")
        raise RunError(f"A verifier process died while starting, {_ATTEMPTS} times. Its own messages are above.")

    async def _ask(self, worker: _Worker, message: Any) -> tuple[list[Any], Failure | None]:
        try:
            entries, failure = await worker.ask(message, self._timeout)
        except BaseException:  # cancelled: its late answer must not be taken for the next job's
            self._discard(worker)
            raise
        if failure or self._closed:
            self._discard(worker)
        if self._closed:
            raise RunError("The verifier pool is closed.")
        return entries, failure

    def _discard(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        worker.close()

    def close(self) -> None:
        """Ends every worker. A job under way fails."""
        self._closed = True
        while self._idle:
            self._discard(self._idle.pop())
        for worker in self._workers:
            worker.stop()

"""Running a script on an input, or a program against tests."""

import os
import signal
import socket
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from olmo_rl.errors import UsageError
from olmo_rl.sandbox import inside, scratch
from olmo_rl.sandbox.channel import frame
from olmo_rl.sandbox.fork_server import Ending, ForkServer, SandboxError, is_readable
from olmo_rl.sandbox.pipes import Pipes
from olmo_rl.sandbox.watch import POLL_SECONDS, Excess, Limits, Watch

LAYERS = ("Landlock", "seccomp", "resource limits")
_DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    """Its end."""
    status: int
    """The exit status, or minus the signal that ended it."""
    cpu_seconds: float
    exceeded: Excess | None
    """The limit that it broke, if so. One that runs out of memory gets a MemoryError."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.exceeded is None


class Outcome(NamedTuple):
    """Of one test."""

    passed: bool
    cpu_seconds: float


class Sandbox:
    """Runs Python programs, one at a time, each in a fresh confined process. Its methods block.

    Where a layer does not hold it raises UsageError, unless `unconfined`. After a SandboxError it can be used again.

        with Sandbox() as sandbox:
            sandbox.run("print(int(input()) + 1)", stdin="41").stdout  # "42\\n"
            [outcome.passed for outcome in sandbox.run_tests("def f(): return 1", ["assert f() == 1"])]  # [True]
    """

    def __init__(self, *, unconfined: bool = False, folder: Path | None = None) -> None:
        """Scratch folders are made in `folder`, or else in TMPDIR."""
        self._unconfined, self._folder = unconfined, folder
        self._servers: dict[str, ForkServer] = {}
        with self._recovering():
            self.missing = self._server("programs").missing
            """Why each layer that does not hold here does not."""

    def describe(self) -> str:
        """A sentence on which layers hold."""
        holding = ", ".join(layer for layer in LAYERS if layer not in self.missing)
        return f"Programs are confined by: {holding}." + _describe_missing(self.missing)

    def run(self, source: str, stdin: str = "", limits: Limits = _DEFAULT_LIMITS) -> Run:
        """Runs a script with real pipes."""
        with self._recovering(), ExitStack() as stack:
            server = self._server("programs")
            pipes = Pipes(stack, frame(source), stdin.encode(errors="replace"))
            server.start(inside.run_script, pipes.theirs, limits.cpu_seconds, limits.memory_mb)
            pipes.close_theirs()
            exceeded = pipes.pump(server, limits)
            ending, exceeded = _finish(server, limits, exceeded)
            return Run(*pipes.printed(), ending.status, ending.cpu_seconds, exceeded)

    def run_tests(
        self, source: str, tests: Sequence[str], limits: Limits = _DEFAULT_LIMITS
    ) -> Generator[Outcome, None, None]:
        """Runs each test, such as an assert, against a fresh process of the program. Close it to skip the rest."""
        with self._recovering(), open(os.devnull, "r+b", buffering=0) as nowhere:
            streams = [nowhere.fileno()] * 3
            number = 0
            while number < len(tests):
                # One process runs all the tests, unless one of them ends it.
                with self._checker(source, tests, streams, limits) as checker:
                    is_alive = True
                    while is_alive and number < len(tests):
                        outcome, is_alive = self._run_test(checker, number, streams, limits)
                        number += 1
                        try:
                            yield outcome
                        except GeneratorExit:
                            return

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _checker(
        self, source: str, tests: Sequence[str], streams: list[int], limits: Limits
    ) -> Iterator[socket.socket]:
        server = self._server("tests")
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                cpu_seconds = (limits.cpu_seconds + 1) * len(tests)
                server.start(inside.check_program, [*streams, theirs.fileno()], cpu_seconds, limits.memory_mb)
            ours.settimeout(60)
            ours.sendall(frame((source, list(tests))))
            yield ours
        _finish(server, Limits(cpu_seconds), None)

    def _run_test(
        self, checker: socket.socket, number: int, streams: list[int], limits: Limits
    ) -> tuple[Outcome, bool]:
        """Also says whether the checker can take another test."""
        programs, tests = self._server("programs"), self._server("tests")
        one_end, other_end = socket.socketpair()
        with one_end, other_end:
            programs.start(inside.serve_program, [*streams, one_end.fileno()], limits.cpu_seconds, limits.memory_mb)
            with suppress(ConnectionError):  # Compiling the program may have ended it.
                socket.send_fds(checker, [number.to_bytes(4, "little")], [other_end.fileno()])
        watch = Watch([programs, tests], limits)
        exceeded = None
        while not exceeded and not is_readable(checker, POLL_SECONDS):
            exceeded = watch.excess()
        verdict = b""
        if not exceeded:
            with suppress(ConnectionError):
                verdict = checker.recv(1)
        if verdict != inside.PASSED and not exceeded:
            # One of the two may have been killed. Its socket closes a moment before its server can tell us.
            (programs if verdict else tests).has_ended(4 * POLL_SECONDS)
        ending, exceeded = _finish(programs, limits, exceeded)
        return Outcome(verdict == inside.PASSED and not exceeded, ending.cpu_seconds), bool(verdict)

    def _server(self, purpose: str) -> ForkServer:
        if purpose not in self._servers:
            server = self._servers[purpose] = ForkServer(self._folder)
            if server.missing and not self._unconfined:
                raise UsageError(
                    f"Programs cannot be confined on this machine.{_describe_missing(server.missing)} Name a remote "
                    "service with the reward's code.url, or set code.unconfined=true to let them do whatever your "
                    "account can."
                )
        return self._servers[purpose]

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """After any error a child may still run, so the next run gets new servers."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SandboxError(f"The sandbox failed: {error}.") from error
            raise


def _describe_missing(missing: dict[str, str]) -> str:
    return "".join(f" {layer} is missing: {cause.rstrip('.')}." for layer, cause in missing.items())


def _finish(server: ForkServer, limits: Limits, exceeded: Excess | None) -> tuple[Ending, Excess | None]:
    """The verdict must not depend on whether the watch happened to look in time."""
    if scratch.is_overfull(server.folder):
        exceeded = exceeded or "files"
    ended_by_itself = server.has_ended()
    ending = server.end()
    if ending.cpu_seconds > limits.cpu_seconds:
        exceeded = exceeded or "time"
    # A confined program cannot send a signal, not even to itself.
    if ended_by_itself and ending.status == -signal.SIGKILL and not exceeded and not server.missing:
        raise SandboxError("A program was killed from outside, perhaps because the machine ran out of memory.")
    return ending, exceeded

"""A script's standard streams, and the pipe that brings it its source."""

import os
import select
from contextlib import ExitStack

from olmo_rl.sandbox.fork_server import ForkServer
from olmo_rl.sandbox.watch import POLL_SECONDS, Excess, Limits, Watch

_STDERR_KEPT = 1 << 14


class Pipes:
    """`stack` closes whatever is still open."""

    def __init__(self, stack: ExitStack, source: bytes, stdin: bytes) -> None:
        self._open: set[int] = set()
        stack.callback(lambda: self._close(*self._open))
        (their_stdin, our_stdin), (self._stdout, their_stdout) = self._pipe(), self._pipe()
        (self._stderr, their_stderr), (their_source, our_source) = self._pipe(), self._pipe()
        self.theirs = [their_stdin, their_stdout, their_stderr, their_source]
        self._unwritten = {our_source: memoryview(source), our_stdin: memoryview(stdin)}
        self._printed = {self._stdout: bytearray(), self._stderr: bytearray()}
        self._poll = select.poll()
        for descriptor in (*self._unwritten, *self._printed):
            os.set_blocking(descriptor, False)
            self._poll.register(descriptor, select.POLLOUT if descriptor in self._unwritten else select.POLLIN)
        for descriptor in self._unwritten:
            self._write(descriptor)

    def close_theirs(self) -> None:
        self._close(*self.theirs)

    def pump(self, server: ForkServer, limits: Limits) -> Excess | None:
        """Feeds and reads the child until it has ended or broken a limit."""
        watch = Watch([server], limits)
        server.wait_for_child()
        self._poll.register(server.control, select.POLLIN)
        while True:
            ready = [descriptor for descriptor, _ in self._poll.poll(1000 * POLL_SECONDS)]
            if ready == [server.control.fileno()]:  # It has ended, and all that it printed has been read.
                return None
            for descriptor in ready:
                if descriptor in self._unwritten:
                    self._write(descriptor)
                elif descriptor in self._printed:
                    self._read(descriptor)
            if len(self._printed[self._stdout]) > limits.output_bytes:
                del self._printed[self._stdout][limits.output_bytes :]
                return "output"
            if exceeded := watch.excess():
                return exceeded

    def printed(self) -> tuple[str, str]:
        return self._printed[self._stdout].decode(errors="replace"), self._printed[self._stderr].decode(
            errors="replace"
        )

    def _write(self, descriptor: int) -> None:
        try:
            rest = self._unwritten[descriptor]
            rest = self._unwritten[descriptor] = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            return
        except BrokenPipeError:  # It need not read all of its input.
            rest = memoryview(b"")
        if not rest:
            self._poll.unregister(descriptor)
            self._close(descriptor)

    def _read(self, descriptor: int) -> None:
        if chunk := os.read(descriptor, 1 << 16):
            self._printed[descriptor] += chunk
            del self._printed[self._stderr][:-_STDERR_KEPT]
        else:
            self._poll.unregister(descriptor)

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self._open.update(ends)
        return ends

    def _close(self, *descriptors: int) -> None:
        for descriptor in descriptors:
            self._open.remove(descriptor)
            os.close(descriptor)

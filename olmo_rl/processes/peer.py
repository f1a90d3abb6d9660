"""Calls to an object in another process, which dials back and proves itself with a key before anything is unpickled."""

import asyncio
import contextlib
import hmac
import itertools
import secrets
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import Child, Exit
from olmo_rl.processes.keeper import POLL_SECONDS
from olmo_rl.processes.messages import CALLER_VARIABLE, Call, read_message, write_message
from olmo_rl.processes.output import output_hint

T = TypeVar("T")
Launch = Callable[[str, Mapping[str, str], asyncio.Event], Coroutine[Any, Any, Exit]]
"""Runs a module with more environment variables until it ends, or until the event is set, which kills it."""

_CONNECTING = -1
"""In place of a call's number, for the wait until the process has dialled back."""


async def launch_here(
    module: str, variables: Mapping[str, str], stop: asyncio.Event, is_lost: Callable[[Child], bool] | None = None
) -> Exit:
    """The `Launch` on this machine. It also ends a process of which `is_lost` says so."""
    child = Child(module, variables=variables)
    try:
        while child.alive and not stop.is_set() and not (is_lost and is_lost(child)):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), POLL_SECONDS)
    finally:
        ended = await uninterrupted(asyncio.to_thread(child.end))
    return ended


async def uninterrupted(cleanup: Coroutine[Any, Any, T]) -> T:
    """Lets a cancellation through only once the cleanup has ended."""
    task = asyncio.create_task(cleanup)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


class Peer:
    """The calling side. Once the process has ended, for any reason, every call raises RunError.

    peer = Peer("Engine 0")
    await peer.start("my.module", launch_here, "127.0.0.1")  # The module runs `serve(Engine())`.
    await peer.call("pause")
    await peer.close()
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.failure: str | None = None
        self.quoted_output = ""
        """After `close`: the end of what the process printed, to add to an error message."""
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._stop = asyncio.Event()
        self._process: asyncio.Task[Exit] | None = None

    async def start(self, module: str, launch: Launch, address: str) -> None:
        """Launches a module that calls `serve`, and that can reach us at `address`."""
        key = secrets.token_hex(32).encode()
        connected = self._waiting[_CONNECTING] = asyncio.get_running_loop().create_future()

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                offered = await asyncio.wait_for(reader.readexactly(len(key)), 60)
                if hmac.compare_digest(offered, key) and not connected.done():
                    self._writer = writer
                    connected.set_result(None)
                    await self._read_answers(reader)

        server = await asyncio.start_server(accept, address, 0)
        with contextlib.closing(server):
            caller = f"{address} {server.sockets[0].getsockname()[1]} {key.decode()}"
            self._process = asyncio.create_task(launch(module, {CALLER_VARIABLE: caller}, self._stop))
            self._process.add_done_callback(self._on_exit)
            await connected

    async def call(self, method: str, *arguments: Any) -> Any:
        """Awaits a coroutine method of the served object. Cancelling cancels it there."""
        if self.failure or self._writer is None:
            raise RunError(self.failure or f"{self.name} has not been started.")
        number = next(self._numbers)
        write_message(self._writer, Call(number, method, arguments))
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._waiting[number]
            if answer.cancelled() and not self.failure:
                write_message(self._writer, Call(number, None))

    def fail(self, cause: str) -> None:
        """Fails all calls, and kills the process."""
        if self.failure:
            return
        self.failure = f"{self.name} {cause}"
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(RunError(self.failure))
        self._stop.set()
        if self._writer is not None:
            self._writer.transport.abort()

    async def close(self) -> None:
        """Returns once nothing of the process is left."""
        self.fail("was closed.")
        if self._process is not None:
            await asyncio.wait([self._process])

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                answer = await read_message(reader)
                waiting = self._waiting.get(answer.number)
                if waiting is None or waiting.done():
                    continue
                if answer.error is None:
                    waiting.set_result(answer.value)
                elif answer.error is UsageError:
                    waiting.set_exception(UsageError(answer.value))
                else:
                    waiting.set_exception(RunError(f"{self.name} failed: {answer.value.rstrip('.')}. {output_hint()}"))
        finally:
            self.fail(f"died. {output_hint()}")

    def _on_exit(self, process: asyncio.Task[Exit]) -> None:
        if process.cancelled():
            return
        if error := process.exception():
            self.fail(f"was lost: {error}")
        else:
            self.quoted_output = process.result().quoted_output()
            self.fail(f"ended with exit status {process.result().status}. {output_hint()}")

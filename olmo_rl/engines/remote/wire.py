"""Calls to an object in another process, which dials back and proves itself with a key before anything is unpickled."""

import asyncio
import contextlib
import hmac
import itertools
import os
import pickle
import secrets
import sys
import traceback
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NoReturn, TypeVar

from olmo_rl.distributed.tether import POLL_SECONDS, Tether, output_hint
from olmo_rl.errors import RunError, UsageError

T = TypeVar("T")
Launch = Callable[[str, Mapping[str, str]], Coroutine[Any, Any, int]]
"""Runs a module with more environment variables, and returns its exit status. Cancelling kills the process."""

# What torchrun tells a learner. A child that saw these would take itself for a rank, or use the learners' store.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "NUM_NODES")
_RANK_PREFIXES = ("LOCAL_RANK", "LOCAL_WORLD_", "GROUP_RANK", "GROUP_WORLD_", "ROLE_", "MASTER_", "TORCHELASTIC_")


async def launch_here(module: str, variables: Mapping[str, str]) -> int:
    """The `Launch` on this machine."""
    inherited = {k: v for k, v in os.environ.items() if k not in _RANK_VARIABLES and not k.startswith(_RANK_PREFIXES)}
    tether = Tether(module, {**inherited, **variables})
    try:
        while tether.alive:
            await asyncio.sleep(POLL_SECONDS)
    finally:
        status = await uninterrupted(asyncio.to_thread(tether.end))
    return status


async def uninterrupted(cleanup: Coroutine[Any, Any, T]) -> T:
    """Lets a cancellation through only once the cleanup has ended."""
    task = asyncio.create_task(cleanup)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def _write(writer: asyncio.StreamWriter, message: tuple[Any, ...]) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    writer.write(len(data).to_bytes(8, "little") + data)


async def _read(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8), "little")))


class Peer:
    """The calling side. Once the process has ended, for any reason, every call raises RunError."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.failure: str | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._life: asyncio.Task[int] | None = None

    async def start(self, module: str, launch: Launch, address: str) -> None:
        """Launches a module that calls `serve`, and that can reach us at `address`."""
        key = secrets.token_hex(32).encode()
        connected = self._waiting[-1] = asyncio.get_running_loop().create_future()

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                offered = await asyncio.wait_for(reader.readexactly(len(key)), 60)
                if hmac.compare_digest(offered, key) and not connected.done():
                    self._writer = writer
                    connected.set_result(None)
                    await self._listen(reader)

        server = await asyncio.start_server(accept, address, 0)
        with contextlib.closing(server):
            caller = f"{address} {server.sockets[0].getsockname()[1]} {key.decode()}"
            self._life = asyncio.create_task(launch(module, {"OLMO_RL_CALLER": caller}))
            self._life.add_done_callback(self._on_exit)
            await connected

    async def call(self, method: str, *args: Any) -> Any:
        """Awaits a coroutine method of the served object. Cancelling cancels it there."""
        if self.failure or self._writer is None:
            raise RunError(self.failure or f"{self.name} has not been started.")
        number = next(self._numbers)
        _write(self._writer, (number, method, args))
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._waiting[number]
            if answer.cancelled() and not self.failure:
                _write(self._writer, (number, None, ()))

    def fail(self, cause: str) -> None:
        """Fails all calls, and kills the process."""
        if self.failure:
            return
        self.failure = f"{self.name} {cause}"
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(RunError(self.failure))
        if self._life is not None:
            self._life.cancel()
        if self._writer is not None:
            self._writer.transport.abort()

    async def close(self) -> None:
        self.fail("was closed.")
        if self._life is not None:
            await asyncio.wait([self._life])

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                number, error, value = await _read(reader)
                if (answer := self._waiting.get(number)) is None or answer.done():
                    continue
                if error is None:
                    answer.set_result(value)
                elif error is UsageError:
                    answer.set_exception(UsageError(value))
                else:
                    answer.set_exception(RunError(f"{self.name} failed: {value.rstrip('.')}. {output_hint()}"))
        finally:
            self.fail(f"died. {output_hint()}")

    def _on_exit(self, life: asyncio.Task[int]) -> None:
        if not life.cancelled():
            error = life.exception()
            self.fail(f"was lost: {error}" if error else f"ended with exit status {life.result()}. {output_hint()}")


async def serve(target: object) -> NoReturn:
    """The called side. It ends the process when the caller has gone."""
    address, port, key = os.environ.pop("OLMO_RL_CALLER").split()
    reader, writer = await asyncio.open_connection(address, int(port))
    writer.write(key.encode())
    os.environ["OLMO_RL_ADDRESS"] = writer.get_extra_info("sockname")[0]
    tasks: dict[int, asyncio.Task[None]] = {}
    shown: set[type] = {RunError}

    async def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            _write(writer, (number, None, await getattr(target, method)(*args)))
        except ValueError as error:
            _write(writer, (number, UsageError, str(error)))
        except Exception as error:
            if type(error) not in shown:  # One failure reaches every request under way.
                shown.add(type(error))
                traceback.print_exc()
            _write(writer, (number, RunError, str(error) or repr(error)))
        finally:
            tasks.pop(number, None)

    with contextlib.suppress(OSError, EOFError):
        while True:
            number, method, args = await _read(reader)
            if method is not None:
                tasks[number] = asyncio.create_task(answer(number, method, args))
            elif task := tasks.pop(number, None):
                task.cancel()
    sys.stderr.flush()
    os._exit(0)


def own_address() -> str:
    """For the called side: the address at which the caller reaches this machine."""
    return os.environ["OLMO_RL_ADDRESS"]

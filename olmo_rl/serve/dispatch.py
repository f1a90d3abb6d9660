"""From the web server's event loop to the main thread of every rank, one command at a time."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
from collections.abc import Callable
from typing import Any

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.watchdog import Watchdog
from olmo_rl.engines.embedded.threads import release_cpu_threads
from olmo_rl.errors import RunError, UsageError
from olmo_rl.serve.worker import Worker

log = logging.getLogger(__name__)

_IDLE, _STOP = "idle", "stop"
_IDLE_SECONDS = 0.5
"""How often a server with nothing to do shows the other ranks and the watchdog that it lives."""


class Dispatcher:
    """Rank 0 calls `lead`, and the others `follow`."""

    def __init__(self, worker: Worker, control: ControlGroup, watchdog: Watchdog) -> None:
        self._worker, self._control, self._watchdog = worker, control, watchdog
        self._commands: queue.SimpleQueue[tuple[str, list[Any], concurrent.futures.Future[Any]]] = queue.SimpleQueue()

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Has every rank run a method of `Worker`, and returns rank 0's result."""
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()
        self._commands.put((method.__name__, list(arguments), done))
        return await asyncio.wrap_future(done)

    def lead(self, should_stop: Callable[[], bool]) -> None:
        while not should_stop():
            try:
                self._lead_one(*self._commands.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                self._control.broadcast([_IDLE, []])
                self._watchdog.mark("waiting for calls")
        self._control.broadcast([_STOP, []])

    def follow(self) -> None:
        while True:
            name, arguments = self._control.broadcast(None)
            if name == _STOP:
                return
            if name == _IDLE:
                self._watchdog.mark("waiting for calls")
            else:
                with contextlib.suppress(UsageError):  # Rank 0 has the same one, and tells the client.
                    self._run(name, arguments)

    def _lead_one(self, name: str, arguments: list[Any], done: concurrent.futures.Future[Any]) -> None:
        self._control.broadcast([name, arguments])
        try:
            result = self._run(name, arguments)
        except (UsageError, RunError) as error:
            done.set_exception(error)
        except Exception as error:
            if self._control.size > 1:
                raise  # The others may be waiting in a collective, so there is no way on.
            log.exception("%s failed with %r. serve.log has the traceback.", name, error)
            done.set_exception(RunError(f"{name} failed on the server: {error!r}"))
        else:
            done.set_result(result)

    def _run(self, name: str, arguments: list[Any]) -> Any:
        self._watchdog.mark(f"running {name}")
        try:
            return getattr(self._worker, name)(*arguments)
        finally:
            release_cpu_threads()  # The engine may be next.

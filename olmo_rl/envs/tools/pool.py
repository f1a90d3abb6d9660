"""The processes in which tools run, so that one that hangs or dies costs only the call that it was making.

Calls share a few workers, any number at once. When a worker dies or blocks, nobody can tell which call is to blame. So
each of its calls is made again with a worker to itself, and what happens to it there is final.
"""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from olmo_rl.envs.user_code import CallFailed, CallTimedOut, ServiceDown
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import Child
from olmo_rl.processes.peer import Peer, launch_here

START_SECONDS = 300.0
PING_SECONDS = 5.0
_SOLO_WORKERS = 8


class _Worker:
    def __init__(self, paths: Sequence[str]) -> None:
        self.peer = Peer("A tool's process")
        self.calls = 0
        self.is_retired = False
        """It holds a call that cannot be stopped, so it takes no more, and is killed when its others have ended."""
        self.started = asyncio.create_task(self._start(paths))

    @property
    def is_usable(self) -> bool:
        return not self.is_retired and self.peer.failure is None

    def _is_stopped_while_starting(self, child: Child) -> bool:
        """Loading may take minutes, and calls wait for it with no limit of their own. Later, their limits find this."""
        return not self.started.done() and child.is_stopped

    async def _start(self, paths: Sequence[str]) -> None:
        launch = functools.partial(launch_here, is_lost=self._is_stopped_while_starting)
        try:
            async with asyncio.timeout(START_SECONDS):
                await self.peer.start("olmo_rl.envs.tools.worker", launch, "127.0.0.1")
                await self.peer.call("load", list(paths))
        except TimeoutError:
            self.peer.fail(f"did not load its tools within {START_SECONDS:g} s.")
        except (RunError, UsageError) as error:
            self.peer.fail(f"could not load its tools: {error}")


class ToolPool:
    def __init__(self, paths: Sequence[str], size: int) -> None:
        self._paths = paths
        self._size = size
        self._shared: list[_Worker] = []
        self._idle_solo: list[_Worker] = []
        self._solo_places = asyncio.Semaphore(_SOLO_WORKERS)
        self._all: set[_Worker] = set()
        self._closing: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        worker = self._least_busy()
        await asyncio.shield(worker.started)
        if worker.peer.failure:
            raise RunError(worker.peer.failure)

    async def call(self, path: str, arguments: dict[str, Any], seconds: float) -> str:
        with contextlib.suppress(RunError):
            return await self._call_on(self._least_busy(), path, arguments, seconds, is_alone=False)
        async with self._solo_places:
            self._idle_solo = [worker for worker in self._idle_solo if worker.is_usable]
            worker = self._idle_solo.pop() if self._idle_solo else self._new_worker()
            await asyncio.shield(worker.started)
            if worker.peer.failure:
                self._discard(worker)
                raise ServiceDown(worker.peer.failure)
            try:
                return await self._call_on(worker, path, arguments, seconds, is_alone=True)
            except RunError:
                raise CallFailed("The tool crashed.") from None
            finally:
                self._idle_solo.append(worker)

    async def close(self) -> None:
        for worker in list(self._all):
            self._discard(worker)
        await asyncio.gather(*self._closing)

    async def _call_on(
        self, worker: _Worker, path: str, arguments: dict[str, Any], seconds: float, is_alone: bool
    ) -> str:
        """Raises `RunError` if the worker is lost."""
        worker.calls += 1
        try:
            await asyncio.shield(worker.started)  # Its start does not count towards the call's time.
            outcome, text, details = await asyncio.wait_for(worker.peer.call("call", path, arguments), seconds)
        except TimeoutError:
            worker.is_retired = True
            if not is_alone:
                await self._check_answers(worker)
            raise CallTimedOut(seconds) from None
        finally:
            worker.calls -= 1
            if not worker.is_usable and not worker.calls:
                self._discard(worker)
        if outcome == "ok":
            return text
        raise ServiceDown(text, details) if outcome == "down" else CallFailed(text, details)

    async def _check_answers(self, worker: _Worker) -> None:
        try:
            await asyncio.wait_for(worker.peer.call("ping"), PING_SECONDS)
        except TimeoutError:
            worker.peer.fail("is blocked.")
            raise RunError(worker.peer.failure) from None

    def _least_busy(self) -> _Worker:
        self._shared = [worker for worker in self._shared if worker.is_usable]
        if len(self._shared) < self._size and all(worker.calls for worker in self._shared):
            self._shared.append(self._new_worker())
        return min(self._shared, key=lambda worker: worker.calls)

    def _new_worker(self) -> _Worker:
        worker = _Worker(self._paths)
        self._all.add(worker)
        return worker

    def _discard(self, worker: _Worker) -> None:
        if worker in self._all:
            self._all.remove(worker)
            worker.peer.fail("was closed.")
            if not worker.started.done() and not worker.calls:
                worker.started.cancel()
            closing = asyncio.create_task(worker.peer.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

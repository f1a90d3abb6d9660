"""Who computes when: the clients' training calls one after another, and their samples together."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Request
from olmo_rl.serve.dispatch import Dispatcher
from olmo_rl.types import Completion


class Turns:
    """Where the engine shares the learner's cores or GPU and both have work, each gets half of the time."""

    def __init__(self, dispatcher: Dispatcher, pool: EnginePool, most_adapters: int) -> None:
        self._dispatcher, self._pool, self._most_adapters = dispatcher, pool, most_adapters
        self._learner = asyncio.Lock()
        self._is_learning = self._is_paused = False
        self._engine_has_until = 0.0
        self._requests = Counter[str | None]()
        """Those in the engines, by adapter."""
        self._request_left = asyncio.Event()
        self._admission = asyncio.Lock()

    async def learn(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a method of `Worker`. A client has one call here at a time, so clients alternate."""
        async with self._learner:
            if not self._pool.takes_turns:
                return await self._dispatcher.call(method, *arguments)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._engine_has_until - time.monotonic()):
                    await self._until(lambda: not self._requests)
            self._is_learning = True
            started = time.monotonic()
            try:
                if not self._is_paused:
                    self._is_paused = True
                    await self._pool.pause()
                return await self._dispatcher.call(method, *arguments)
            finally:
                self._is_learning = False
                self._engine_has_until = 2 * time.monotonic() - started
                await self._wake_engine()

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        async with self._place_for(request.adapter):
            await asyncio.shield(self._wake_engine())
            return await self._pool.generate(request)

    @contextlib.asynccontextmanager
    async def _place_for(self, adapter: str | None) -> AsyncIterator[None]:
        # First come, first served, or a steady stream for the present adapters would keep another out for ever.
        async with self._admission:
            await self._until(lambda: adapter in self._requests or len(self._requests) < self._most_adapters)
            self._requests[adapter] += 1
        try:
            yield
        finally:
            self._requests -= Counter([adapter])
            self._request_left.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._request_left.clear()
            await self._request_left.wait()

    async def _wake_engine(self) -> None:
        """Only if it has work: on a shared GPU, waking moves the whole model."""
        if self._is_paused and self._requests and not self._is_learning:
            self._is_paused = False
            await self._pool.resume()

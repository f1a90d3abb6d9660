"""An event loop on a thread of its own, for a Trainer that knows nothing of asyncio."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.submit(coroutine).result()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Unlike a `submit`ted future, a task lets `cancel` wait for its clean-up."""

        async def create() -> "asyncio.Task[T]":
            return asyncio.create_task(coroutine)

        return self.run(create())

    def is_done(self, task: "asyncio.Task[Any]", timeout: float) -> bool:
        return bool(self.run(asyncio.wait([task], timeout=timeout))[0])

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        async def cancel_and_wait() -> None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self.run(cancel_and_wait())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

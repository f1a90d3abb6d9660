"""An event loop on a thread of its own, for callers that know nothing of asyncio."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from olmo_rl.errors import RunError

T = TypeVar("T")


class BackgroundLoop:
    """No method waits for longer than `patience` seconds, even if some code blocks the loop."""

    def __init__(self, name: str, patience: float) -> None:
        self._patience = patience
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        result = self.submit(coroutine)
        # In short waits, so that time during which the whole process was suspended does not count.
        for _ in range(10):
            if wait([result], self._patience / 10).done:
                return result.result()
        raise RunError(f"The thread '{self._thread.name}' has not answered for {self._patience:g} s.")

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(min(self._patience, 5.0))
        if not self._thread.is_alive():
            self._loop.close()

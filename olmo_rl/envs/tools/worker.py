"""A process that runs tools: each plain call on a thread of its own, and the coroutines on its event loop."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from olmo_rl.data.imports import load_object
from olmo_rl.envs.user_code import CallFailed, ServiceDown, as_text, is_our_cancellation
from olmo_rl.processes.serving import serve

_MAX_THREADS = 4096


class Worker:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        self._load = functools.cache(load_object)

    async def load(self, paths: list[str]) -> None:
        for path in paths:
            self._load(path)

    async def ping(self) -> None:
        """No answer means that some call has blocked the whole process."""

    async def call(self, path: str, arguments: dict[str, Any]) -> tuple[str, str, str]:
        """How it went ("ok", "error" or "down"), its output or its error's message, and the error's traceback."""
        call = functools.partial(self._load(path), **arguments)
        try:
            if inspect.iscoroutinefunction(call):
                value = await call()
            else:
                value = await asyncio.get_running_loop().run_in_executor(self._threads, _call_plainly, call)
            if inspect.isawaitable(value):  # As from a coroutine function behind a plain decorator.
                value = await value
            return "ok", as_text(value), ""
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_our_cancellation(error):
                raise
            failure = error if isinstance(error, CallFailed) else CallFailed.from_error(error)
            return "down" if isinstance(failure, ServiceDown) else "error", str(failure), failure.details


def _call_plainly(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except StopIteration as error:  # asyncio cannot pass this one on, and the call would never return.
        raise CallFailed.from_error(error) from error


if __name__ == "__main__":
    asyncio.run(serve(Worker()))

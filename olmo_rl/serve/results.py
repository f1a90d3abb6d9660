"""Tinker's futures: a call is answered at once with an id, and its client then polls for the result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from olmo_rl.errors import RunError, UsageError

log = logging.getLogger(__name__)

Answer = bytes | dict[str, Any]
"""A protobuf message, or JSON."""
Work = Callable[[], Awaitable[Answer]]

KEEP_FETCHED_SECONDS = 90.0
"""An answer may be lost on its way. The SDK then asks again within 30 s."""


@dataclass(eq=False)
class _Result:
    answer: asyncio.Future[Answer]
    task: asyncio.Task[None] | None = None
    """Until the work ends."""
    expiry: asyncio.TimerHandle | None = None


class Results:
    def __init__(self, keep_seconds: float) -> None:
        """A result that nobody fetches is kept for `keep_seconds`."""
        self._keep_seconds = keep_seconds
        self._results: dict[str, _Result] = {}
        self._closed_because: str | None = None

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._results

    def start(self, request_id: str, work: Work) -> asyncio.Task[None]:
        result = self._results[request_id] = _Result(asyncio.get_running_loop().create_future())

        async def run() -> None:
            self._settle(request_id, await _answer_of(work))

        result.task = asyncio.create_task(run())
        return result.task

    def refuse(self, request_id: str, reason: str) -> None:
        self._results[request_id] = _Result(asyncio.get_running_loop().create_future())
        self._settle(request_id, failure(reason))

    def cancel(self, request_id: str, reason: str) -> None:
        result = self._results.get(request_id)
        if result is not None and result.task is not None:
            result.task.cancel()
            self._settle(request_id, failure(reason))

    def close(self, reason: str) -> None:
        """The SDK polls a server that has gone for ever, so every client must hear of the end first."""
        self._closed_because = reason
        for request_id in list(self._results):
            self.cancel(request_id, reason)

    async def fetch(self, request_id: str, seconds: float) -> Answer | None:
        """None if it is not ready within `seconds`."""
        result = self._results.get(request_id)
        if result is None:
            return failure(f"There is no result {request_id}: it has expired, or the server has restarted since.")
        if self._closed_because is not None:
            self.cancel(request_id, self._closed_because)
        await asyncio.wait([result.answer], timeout=seconds)
        if not result.answer.done():
            return None
        self._expire_after(request_id, min(KEEP_FETCHED_SECONDS, self._keep_seconds))
        return result.answer.result()

    def _settle(self, request_id: str, answer: Answer) -> None:
        result = self._results[request_id]
        if not result.answer.done():
            result.answer.set_result(answer)
            result.task = None
            self._expire_after(request_id, self._keep_seconds)

    def _expire_after(self, request_id: str, seconds: float) -> None:
        if result := self._results.get(request_id):
            if result.expiry is not None:
                result.expiry.cancel()
            result.expiry = asyncio.get_running_loop().call_later(seconds, self._results.pop, request_id, None)


def failure(reason: str, category: str = "user") -> dict[str, Any]:
    return {"error": reason, "category": category}


async def _answer_of(work: Work) -> Answer:
    try:
        return await work()
    except UsageError as error:
        return failure(str(error))
    except RunError as error:
        log.warning("%s", error)
        return failure(str(error), "server")
    except Exception as error:
        log.exception("A call failed with %r. serve.log has the traceback.", error)
        return failure(f"The server failed with {error!r}. Its log has more.", "server")

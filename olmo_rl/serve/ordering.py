"""A training client numbers its calls from 1. They may arrive in any order, twice, or never."""

import asyncio
from collections.abc import Awaitable, Callable

from olmo_rl.errors import UsageError
from olmo_rl.serve.config import Limits
from olmo_rl.serve.results import Answer, Results, Work


class CallOrder:
    """Runs each of one client's calls once, after all that have a lower number."""

    def __init__(self, model_id: str, results: Results, limits: Limits) -> None:
        self._model_id, self._results, self._limits = model_id, results, limits
        self._next = 1
        self._turns: dict[int, asyncio.Future[None] | None] = {}
        """Of the calls that have arrived and not ended. One that was refused has none, and only fills its place."""
        self._queued_bytes = 0
        self._gap_timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, number: int, work: Work, size: int) -> str:
        """Returns the id of its result, which is that of the first try if the call is a repeat."""
        request_id = f"{self._model_id}:{number}"
        if number < self._next or number in self._turns:
            return request_id
        if reason := self._why_full(size):
            self._turns[number] = None
            self._results.refuse(request_id, reason)
        else:
            turn = self._turns[number] = asyncio.get_running_loop().create_future()
            self._queued_bytes += size
            task = self._results.start(request_id, self._in_turn(turn, number, work, size))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._advance()
        return request_id

    async def drained(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _why_full(self, size: int) -> str | None:
        advice = "so this one was not run. Wait for earlier results first, or raise the server's"
        if len(self._tasks) >= self._limits.queued_calls:
            return f"{len(self._tasks)} calls of this client are waiting, {advice} limits.queued_calls."
        if self._queued_bytes + size > self._limits.queued_mib * 2**20:
            return f"This client's waiting calls would pass {self._limits.queued_mib} MiB, {advice} limits.queued_mib."
        return None

    def _in_turn(self, turn: Awaitable[None], number: int, work: Work, size: int) -> Callable[[], Awaitable[Answer]]:
        async def run() -> Answer:
            try:
                await turn
                return await work()
            finally:
                self._queued_bytes -= size
                if number in self._turns:
                    self._turns[number] = None
                    self._advance()

        return run

    def _advance(self) -> None:
        if self._gap_timer is not None:
            self._gap_timer.cancel()
        while self._next in self._turns and self._turns[self._next] is None:
            del self._turns[self._next]
            self._next += 1
        turn = self._turns.get(self._next)
        if turn is not None and not turn.done():
            turn.set_result(None)
        elif turn is None and self._turns:
            self._gap_timer = asyncio.get_running_loop().call_later(self._limits.gap_seconds, self._give_up_on_gap)

    def _give_up_on_gap(self) -> None:
        """The later calls fail too: a step must not be taken on a batch that lacks a part."""
        reason = (
            f"Call {self._next} of this training client did not arrive within {self._limits.gap_seconds:g} s "
            "(limits.gap_seconds), so the calls after it were not run. It may have failed in the client."
        )
        for turn in self._turns.values():
            if turn is not None and not turn.done():
                turn.set_exception(UsageError(reason))
        self._next = max(self._turns) + 1
        self._turns.clear()

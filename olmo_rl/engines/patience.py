"""How long anything waits for a silent engine."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

HURRIED_SECONDS = 10.0
"""The limit once the run must stop: a pre-empted job has only minutes to save."""


class Patience:
    """Waits are counted in ticks, not read from a clock: time for which this process was suspended is no stall."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self.tick_seconds = min(stall_seconds / 10, 1.0)
        self.must_hurry: Callable[[], bool] = lambda: False

    def seconds(self) -> float:
        """Asked at each tick, so that hurrying also shortens a wait that has begun."""
        return min(self.stall_seconds, HURRIED_SECONDS) if self.must_hurry() else self.stall_seconds

    async def wait_for_any(
        self, futures: Iterable[asyncio.Future[Any]], excused: Callable[[], bool] = lambda: False
    ) -> bool:
        """Whether one of them was done in time. The count starts again at each tick for which the wait is `excused`."""
        futures, waited = list(futures), 0.0
        while waited < self.seconds():
            done, _ = await asyncio.wait(futures, timeout=self.tick_seconds, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return True
            waited = 0.0 if excused() else waited + self.tick_seconds
        return False

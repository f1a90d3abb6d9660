"""Asking a service that may be down: retries with back-off, and a stop when it stays down."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

from olmo_rl.errors import RunError
from olmo_rl.rewards.protocol import Fault, Score

log = logging.getLogger(__name__)

FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_LEAST_FAILURES = 3
"""Fewer failed samples than this are no outage, however far apart they are."""


class Service:
    """Bounds the requests under way. A sample that pauses between attempts leaves its place to another."""

    def __init__(self, name: str, *, concurrency: int, attempts: int, outage_seconds: float) -> None:
        self._name, self._attempts, self._outage_seconds = name, attempts, outage_seconds
        self._slots = asyncio.Semaphore(concurrency)
        self._failing_since: float | None = None
        self._failed_samples = 0
        self._jitter = random.Random()

    async def ask(self, request: Callable[[], Awaitable[Score | Fault]]) -> Score | Fault:
        """The first score that `request` gives, or its last fault."""
        for attempt in range(self._attempts):
            if attempt:
                await self._pause(attempt)
            async with self._slots:
                verdict = await request()
            if isinstance(verdict, Score):
                self._failing_since, self._failed_samples = None, 0
                return verdict
            if self._failing_since is None:
                self._failing_since = time.monotonic()
            self._failed_samples += attempt == self._attempts - 1
            # A server that hangs fails so slowly that no sample uses up its attempts in time.
            if self._failed_samples >= _LEAST_FAILURES or verdict.kind == "timeout":
                self._stop_if_down(verdict)
        return verdict

    async def wait_until_up(self, probe: Callable[[], Awaitable[Fault | None]]) -> None:
        """For a server that starts beside the run."""
        deadline = time.monotonic() + self._outage_seconds
        attempt = 0
        while fault := await probe():
            if time.monotonic() >= deadline:
                raise RunError(f"{self._name} did not answer in {self._outage_seconds:g} s. {fault.reason}")
            if not attempt:
                log.warning(
                    "%s does not answer. %s Waiting up to %g s.", self._name, fault.reason, self._outage_seconds
                )
            attempt += 1
            await self._pause(min(attempt, 4))

    def _stop_if_down(self, fault: Fault) -> None:
        assert self._failing_since is not None
        seconds = time.monotonic() - self._failing_since
        if seconds >= self._outage_seconds:
            raise RunError(
                f"{self._name} has given no verdict for {seconds:.0f} s. {fault.reason} "
                "Once it works, run the same command to go on."
            )

    async def _pause(self, attempt: int) -> None:
        longest = min(_LONGEST_PAUSE, FIRST_PAUSE * 2 ** (attempt - 1))
        await asyncio.sleep(self._jitter.uniform(longest / 2, longest))  # So that retries do not arrive together.

"""The process of one asynchronous verifier, in which many samples are under way at once."""

import asyncio
import sys
import traceback
from collections.abc import Sequence

from olmo_rl.errors import UsageError
from olmo_rl.processes.serving import serve
from olmo_rl.rewards import functions
from olmo_rl.rewards.protocol import Attempt, Fault, Verdict, Verifier
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.rewards.worker import limit_memory

_CHECKS = 5


class AsyncWorker:
    async def load(self, path: list[str], name: str, shipped: functions.Shipped, settings: RewardSettings) -> None:
        sys.path[:] = path
        self._timeout = settings.timeout
        self._slots = asyncio.Semaphore(settings.concurrency)
        try:
            self._loaded = functions.load(name, shipped)
            if isinstance(self._loaded, Verifier):
                await self._loaded.start()
        except Exception as error:
            raise UsageError(functions.explain_load_error(name, error)) from None
        limit_memory(settings.memory_mb)

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return await asyncio.gather(*map(self._verify_in_time, attempts))

    async def ping(self) -> None:
        """Shows that the event loop turns."""

    async def close(self) -> None:
        if isinstance(self._loaded, Verifier):
            await self._loaded.close()

    async def _verify_in_time(self, attempt: Attempt) -> Verdict:
        async with self._slots:
            task = asyncio.create_task(self._verify(attempt))
            try:
                # Several short waits, so that the time for which another sample held the loop counts only once.
                for _ in range(_CHECKS):
                    await asyncio.wait([task], timeout=self._timeout / _CHECKS)
                    if task.done():
                        return task.result()
                return Fault(f"It took more than {self._timeout:g} s.", "timeout")
            finally:
                task.cancel()

    async def _verify(self, attempt: Attempt) -> Verdict:
        loaded = self._loaded
        try:
            returned = await (loaded.verify(attempt) if isinstance(loaded, Verifier) else loaded(attempt))
        except (Exception, asyncio.CancelledError):  # The verifier may let a cancellation of its own tasks through.
            return Fault(traceback.format_exc())
        return functions.as_verdict(returned, loaded)


if __name__ == "__main__":
    asyncio.run(serve(AsyncWorker()))

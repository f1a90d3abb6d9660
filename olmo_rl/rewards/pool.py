"""Verifier processes that can be killed. A hang or a crash costs the one sample that the worker was on."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from olmo_rl.errors import RunError, UsageError
from olmo_rl.rewards import worker
from olmo_rl.rewards.built_in import TEXT
from olmo_rl.rewards.functions import Description, Shipped
from olmo_rl.rewards.protocol import Attempt, Exhausted, Fault, Verdict
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.rewards.worker_handle import Interruption, Limits, WorkerHandle

_ATTEMPTS = 5


class VerifierPool:
    """Runs named verifiers on groups of samples. A worker is added only when all the others are busy."""

    def __init__(self, shipped: Mapping[str, Shipped], settings: RewardSettings) -> None:
        self.shipped = dict(shipped)
        self.settings = settings
        self.descriptions: dict[str, Description] = {}
        """Of all but the built-in verifiers, once a worker has started."""
        self._slots = asyncio.Semaphore(settings.workers or max(2, min(16, (os.cpu_count() or 1) // 2)))
        self._first_start = asyncio.Lock()
        self._idle: list[WorkerHandle] = []
        self._workers: set[WorkerHandle] = set()
        self._closed = False

    @property
    def pids(self) -> list[int]:
        return [handle.pid for handle in self._workers]

    async def start(self) -> None:
        """Starts one worker, which shows that every verifier loads."""
        async with self._first_start:
            if not self._workers:
                async with self._slots:
                    self._idle.append(await self._start_worker())

    async def run(self, name: str, attempts: Sequence[Attempt]) -> list[Verdict]:
        is_built_in = self.shipped[name] in TEXT
        limits = Limits(self.settings.timeout, self.settings.load_timeout, counts_cpu=is_built_in)
        verdicts: list[Verdict] = []
        failed_starts = 0
        retried = None
        async with self._slots:
            while len(verdicts) < len(attempts):
                was_idle = bool(self._idle)
                handle = self._idle.pop() if was_idle else await self._start_worker()
                entries, interruption = await self._ask(handle, (name, attempts[len(verdicts) :]), limits)
                verdicts += [worker.decode(entry) for entry in entries if not isinstance(entry, str)]
                if interruption is None:
                    self._idle.append(handle)
                elif not entries:
                    failed_starts += not was_idle
                    if failed_starts == _ATTEMPTS:
                        raise RunError(
                            f"{_ATTEMPTS} verifier processes did not begin their work: {interruption.value}."
                        )
                elif len(verdicts) < len(attempts):
                    # What may have come from outside is tried once more, before the sample is blamed for it.
                    may_be_chance = interruption is Interruption.STALLED or (
                        interruption is Interruption.DIED and is_built_in
                    )
                    if may_be_chance and retried != len(verdicts):
                        retried = len(verdicts)
                    else:
                        verdicts.append(self._blame(interruption, is_built_in))
        return verdicts

    def _blame(self, interruption: Interruption, is_built_in: bool) -> Verdict:
        failure = Exhausted if is_built_in else Fault
        if interruption is Interruption.TIMEOUT:
            return failure(f"It took more than {self.settings.timeout:g} s.", "timeout")
        if interruption is Interruption.DIED:
            return failure("Its process died, or ran out of memory.", "crash")
        return Fault(f"It did not finish: {interruption.value}.", "timeout")

    async def _start_worker(self) -> WorkerHandle:
        settings = self.settings
        load_now = [name for name, shipped in self.shipped.items() if shipped not in TEXT]
        setup = (import_folders(), self.shipped, load_now, settings.memory_mb)
        limits = Limits(settings.timeout, settings.load_timeout, is_setup=True)
        for _ in range(_ATTEMPTS):
            if self._closed:
                raise RunError("The verifier pool is closed.")
            handle = WorkerHandle()
            self._workers.add(handle)
            entries, interruption = await self._ask(handle, setup, limits)
            answers = [entry for entry in entries if isinstance(entry, dict)]
            for answer in answers:
                if "error" in answer:
                    self._discard(handle)
                    raise UsageError(answer["error"])
                self.descriptions[answer["name"]] = Description(*answer["description"])
            if interruption is None:
                return handle
            if interruption is Interruption.LOAD_TIMEOUT:
                raise slow_to_load(load_now[len(answers) :], settings)
        raise RunError(f"A verifier process died while starting, {_ATTEMPTS} times. Its own messages are above.")

    async def _ask(self, handle: WorkerHandle, message: Any, limits: Limits) -> tuple[list[Any], Interruption | None]:
        try:
            entries, interruption = await handle.ask(message, limits)
        except BaseException:  # cancelled: its late answer must not be taken for the next job's
            self._discard(handle)
            raise
        if interruption or self._closed:
            self._discard(handle)
        if self._closed:
            raise RunError("The verifier pool is closed.")
        return entries, interruption

    def _discard(self, handle: WorkerHandle) -> None:
        self._workers.discard(handle)
        handle.close()

    def close(self) -> None:
        """Ends every worker. A job under way fails."""
        self._closed = True
        for handle in self._workers:
            handle.stop()
        while self._idle:
            self._discard(self._idle.pop())


def import_folders() -> list[str]:
    """Our own `sys.path`, so that a worker finds whatever we would."""
    return [os.path.abspath(folder) for folder in sys.path]


def slow_to_load(names: Sequence[str], settings: RewardSettings) -> RunError:
    subject = f"The verifier '{names[0]}'" if names else "A verifier process"
    return RunError(
        f"{subject} did not load in time. If it needs longer, raise the reward's load_timeout, which is "
        f"{settings.load_timeout:g} s."
    )

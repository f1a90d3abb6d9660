"""`code` and `code_stdio`, as the scorer sees them."""

import asyncio
import dataclasses
import functools
import logging
import pickle
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from olmo_rl.notices import NOTICE
from olmo_rl.rewards.built_in import CODE
from olmo_rl.rewards.pool import VerifierPool
from olmo_rl.rewards.programs.extraction import find_program
from olmo_rl.rewards.programs.grader import grade
from olmo_rl.rewards.programs.service import CodeService
from olmo_rl.rewards.programs.tests import read_tests
from olmo_rl.rewards.protocol import Attempt, GroupVerifier, Score, Verdict
from olmo_rl.rewards.settings import CodeSettings, RewardSettings
from olmo_rl.rewards.tasks import together
from olmo_rl.sandbox.runner import Sandbox

log = logging.getLogger(__name__)

_reporting = threading.Lock()


def sandbox_pool(settings: RewardSettings) -> VerifierPool:
    """Workers that each drive a sandbox. Their own limits lie far beyond a test's, and catch only a broken worker."""
    shipped = {kind: pickle.dumps(functools.partial(grade, kind, settings.code)) for kind in CODE}
    timeout = 120 + 60 * max(settings.code.cpu_seconds, 1)
    return VerifierPool(
        shipped, dataclasses.replace(settings, timeout=timeout, memory_mb=max(settings.memory_mb, 4096))
    )


@functools.cache
def report_layers(unconfined: bool) -> None:
    """Says once which layers hold, and raises UsageError if too few do."""
    with Sandbox(unconfined=unconfined) as sandbox:
        log.log(logging.WARNING if sandbox.missing else NOTICE, sandbox.describe())


class CodeVerifier(GroupVerifier):
    def __init__(self, kind: str, settings: CodeSettings, pool: VerifierPool) -> None:
        self._kind, self._settings, self._pool = kind, settings, pool
        self._service: CodeService | None = None

    def check_row(self, ground_truth: Any, columns: Mapping[str, Any]) -> None:
        read_tests(self._kind, ground_truth)

    def check_machine(self) -> None:
        if not self._settings.url:
            with _reporting:
                report_layers(self._settings.unconfined)

    async def start(self) -> None:
        if self._settings.url:
            self._service = CodeService(self._kind, self._settings)
            return
        await asyncio.to_thread(self.check_machine)
        await self._pool.start()

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        # Each sample is a job of its own, since one that never ends takes its whole limit on every test.
        return await together(self._verify, [(attempt,) for attempt in attempts])

    async def close(self) -> None:
        if self._service:
            await self._service.close()

    async def _verify(self, attempt: Attempt) -> Verdict:
        program = find_program(attempt)
        if program is None:
            return Score(0.0)
        if self._service:
            return await self._service.grade(program, read_tests(self._kind, attempt.ground_truth))
        [verdict] = await self._pool.run(self._kind, [Attempt(program, attempt.ground_truth)])
        return verdict

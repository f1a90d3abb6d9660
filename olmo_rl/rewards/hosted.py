"""Verifiers whose code runs in other processes, as the scorer sees them."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from olmo_rl.data.imports import load_object
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.peer import Peer, launch_here
from olmo_rl.rewards.built_in import TEXT
from olmo_rl.rewards.functions import Shipped
from olmo_rl.rewards.pool import VerifierPool, import_folders, slow_to_load
from olmo_rl.rewards.protocol import Attempt, GroupVerifier, Verdict
from olmo_rl.rewards.settings import Implementation
from olmo_rl.rewards.verifiers import import_path

log = logging.getLogger(__name__)

_MAX_LOST_PROCESSES = 3
_CHECKS = 5


def ship(name: str, implementation: Implementation) -> Shipped:
    """The form in which a verifier's code reaches the workers. An object travels as a copy."""
    if isinstance(implementation, str):
        return import_path(implementation)
    import cloudpickle

    try:
        return cloudpickle.dumps(implementation)
    except Exception as error:
        raise UsageError(
            f"The verifier '{name}' runs in other processes, but cannot be copied there: {error}. Let it open such "
            "things itself, as a Verifier does in `start`, or name it as file.py:function."
        ) from None


class BuiltInFunction(GroupVerifier):
    def __init__(self, name: str, pool: VerifierPool) -> None:
        self._name, self._pool = name, pool
        row_check = TEXT[str(pool.shipped[name])].row_check
        self._row_check = load_object(row_check) if row_check else None

    def check_row(self, ground_truth: Any, columns: Mapping[str, Any]) -> None:
        if self._row_check:
            self._row_check(ground_truth)

    async def start(self) -> None:
        await self._pool.start()

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return await self._pool.run(self._name, attempts)


class UsersVerifier(GroupVerifier):
    """A plain function runs in the pool, a sample at a time. Asynchronous code gets a process of its own.

    If that process dies or hangs, the samples that were in it go through the pool, which finds the one to blame.
    """

    is_users = True

    def __init__(self, name: str, pool: VerifierPool) -> None:
        self._name, self._pool = name, pool
        self._peer: Peer | None = None
        self._pings: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._lost_processes = 0
        self._is_concurrent = False

    def check_row(self, ground_truth: Any, columns: Mapping[str, Any]) -> None:
        for column in self._pool.descriptions[self._name].needed_columns:
            if column not in columns:
                raise ValueError(
                    f"it has a parameter '{column}', but there is no such column (there are: "
                    f"{', '.join(columns) or 'none'}). Rename the parameter, or give it a default."
                )

    async def start(self) -> None:
        await self._pool.start()
        self._is_concurrent = self._pool.descriptions[self._name].is_async
        await self._working_peer()

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        if peer := await self._working_peer():
            with contextlib.suppress(RunError):
                return await peer.call("verify_group", attempts)
        return await self._pool.run(self._name, attempts)

    async def close(self) -> None:
        self._is_concurrent = False
        if self._peer and self._pings:
            try:
                with contextlib.suppress(RunError, UsageError, TimeoutError):
                    await asyncio.wait_for(self._peer.call("close"), self._pool.settings.timeout)
            finally:
                self._pings.cancel()
                await self._peer.close()

    async def _working_peer(self) -> Peer | None:
        if not self._is_concurrent:
            return None
        async with self._starting:
            if self._peer and self._peer.failure:
                await self._peer.close()
                self._peer = None
                self._lost_processes += 1
                if self._lost_processes == _MAX_LOST_PROCESSES:
                    self._is_concurrent = False
                    log.warning(
                        "The asynchronous verifier '%s' keeps blocking or ending its process, so each worker now "
                        "runs one sample at a time.",
                        self._name,
                    )
            if self._is_concurrent and self._peer is None:
                self._peer = await self._start_peer()
                self._pings = asyncio.create_task(self._ping(self._peer))
            return self._peer

    async def _start_peer(self) -> Peer:
        settings = self._pool.settings
        peer = Peer(f"The verifier '{self._name}'")
        try:
            async with asyncio.timeout(settings.load_timeout):
                await peer.start("olmo_rl.rewards.async_worker", launch_here, "127.0.0.1")
                await peer.call("load", import_folders(), self._name, self._pool.shipped[self._name], settings)
        except BaseException as error:
            await peer.close()
            if isinstance(error, TimeoutError):
                raise slow_to_load([self._name], settings) from None
            raise
        return peer

    async def _ping(self, peer: Peer) -> None:
        """Gives up on a process whose event loop has stood still for a sample's time."""
        interval = max(self._pool.settings.timeout, 1) / _CHECKS
        while not peer.failure:
            await asyncio.sleep(interval)
            answer = asyncio.ensure_future(peer.call("ping"))
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # `peer.failure` tells it.
            for _ in range(_CHECKS):
                await asyncio.wait([answer], timeout=interval)
            if not answer.done():
                peer.fail("hung.")

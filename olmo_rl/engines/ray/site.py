"""The learner's handle on Ray. Ray runs in a process apart, so it cannot touch the learner's signals, or end it."""

import asyncio
import contextlib
import os
import secrets
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from olmo_rl.engines.ray.node import address_towards, is_listening, is_loopback, ray_environment, split_address
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import Exit
from olmo_rl.processes.peer import Peer, launch_here, uninterrupted

START_SECONDS = 300.0
STOP_SECONDS = 10.0


class RaySite:
    """An asynchronous context manager that reserves room for `count` engines, each with `gpus_each` GPUs.

    With no `cluster` address, it starts a Ray of its own on loopback, which has `local_gpus`. An engine that a cluster
    puts on one of this machine's `learner_gpus` is refused.
    """

    def __init__(
        self,
        cluster: str | None,
        *,
        count: int,
        gpus_each: int,
        local_gpus: Sequence[str] = (),
        learner_gpus: Sequence[str] = (),
    ) -> None:
        self.address = "127.0.0.1"
        """Where the engines reach this machine."""
        self._head = split_address(cluster) if cluster else None
        self._request = (len(local_gpus), set(learner_gpus), count, gpus_each)
        self._placer = Peer("Ray's driver")
        if self._head is None:
            self._variables = ray_environment(self.address, secrets.token_hex(32))
            self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(local_gpus)
            return
        host, port = self._head
        self._variables = ray_environment(host, None)
        if "RAY_AUTH_MODE" not in os.environ and (_has_token() or not is_loopback(host)):
            if not _has_token():
                raise UsageError(f"Set RAY_AUTH_TOKEN to the token of the Ray cluster at {cluster}.")
            self._variables["RAY_AUTH_MODE"] = "token"
        self.address = address_towards(host, port)

    async def __aenter__(self) -> Self:
        cluster = "{}:{}".format(*self._head) if self._head else None
        if self._head and not await asyncio.to_thread(is_listening, *self._head):
            raise UsageError(
                f"No Ray cluster answers at {cluster}. Start it, or unset engine.ray_address and RAY_ADDRESS."
            )
        timer = asyncio.get_running_loop().call_later(START_SECONDS, self._placer.fail, "did not start in time.")
        try:
            await self._placer.start(
                "olmo_rl.engines.ray.placer",
                lambda module, variables, stop: launch_here(module, {**self._variables, **variables}, stop),
                "127.0.0.1",
            )
            await self._placer.call("start", cluster, *self._request)
        except RunError as error:
            await self._placer.close()
            raise RunError(f"{error}{self._placer.quoted_output}") from None
        except BaseException:
            await self._placer.close()
            raise
        finally:
            timer.cancel()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._placer.close()

    async def launch(self, index: int, module: str, variables: Mapping[str, str], stop: asyncio.Event) -> Exit:
        """With `index` bound, the `Launch` of one engine."""
        running = asyncio.create_task(self._placer.call("run", index, module, dict(variables)))
        stopping = asyncio.create_task(stop.wait())
        try:
            finished, _ = await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            stopping.cancel()
            killed = await uninterrupted(self._stop_engine(index))
        return running.result() if running in finished else killed

    async def _stop_engine(self, index: int) -> Exit:
        ended = None
        with contextlib.suppress(RunError, TimeoutError):
            ended = await asyncio.wait_for(self._placer.call("stop", index), STOP_SECONDS)
        return ended or Exit(128 + signal.SIGKILL)


def _has_token() -> bool:
    """In any of the places where Ray looks."""
    return (
        any(map(os.environ.get, ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")))
        or (Path.home() / ".ray/auth_token").exists()
    )

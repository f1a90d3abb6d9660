"""The learner's side of a relay: it sends each parcel to one engine, which passes it to the next, and so on.

No engine applies a parcel before all have it. So when one fails, the chain is simply linked again without it, and the
parcel sent again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from olmo_rl.engines.patience import Patience
from olmo_rl.engines.remote.proxy import RemoteEngine
from olmo_rl.engines.updates.parcels import Parcel
from olmo_rl.engines.updates.station import Station
from olmo_rl.errors import RunError

_UNEXPLAINED_FAILURES = 2
"""Of one parcel, with every engine alive. After that many, the engines are taken to be unable to reach each other."""


class ChainBroken(RunError):
    """Parcels do not get through, although every engine answers."""


class Chain:
    def __init__(self, address: str) -> None:
        self._station = Station(address)
        self._linked: list[RemoteEngine] = []

    async def deliver(self, parcel: Parcel, engines: Sequence[RemoteEngine], patience: Patience) -> None:
        """Returns once each engine holds the parcel, or has failed."""
        unexplained = 0
        while living := _in_chain_order(engines):
            sending = asyncio.create_task(self._send(parcel, living))
            try:
                in_time = await patience.wait_for_any([sending])
            finally:
                sending.cancel()
            if in_time and sending.exception() is None:
                return
            self.unlink()
            await drop_silent_engines(living, patience)
            if not any(engine.failure for engine in living):
                unexplained += 1
                if unexplained == _UNEXPLAINED_FAILURES:
                    raise ChainBroken(str(sending.exception()) if in_time else "A parcel did not arrive in time.")

    def unlink(self) -> None:
        self._station.unlink()
        self._linked = []

    async def _send(self, parcel: Parcel, engines: list[RemoteEngine]) -> None:
        if engines != self._linked:
            await self._link(engines)
        calls = [engine.call("relay_parcel", parcel.entries, len(parcel.buffer)) for engine in engines]
        await _gather_or_cancel(self._station.pass_on(parcel.buffer), *calls)

    async def _link(self, engines: list[RemoteEngine]) -> None:
        self.unlink()
        outlets = await _gather_or_cancel(*(engine.call("open_relay", engine is not engines[-1]) for engine in engines))
        upstreams = [self._station.open_outlet(), *outlets[:-1]]
        calls = [engine.call("link_relay", upstream) for engine, upstream in zip(engines, upstreams, strict=True)]
        await _gather_or_cancel(self._station.link(None), *calls)
        self._linked = engines


async def drop_silent_engines(engines: Sequence[RemoteEngine], patience: Patience) -> None:
    await with_each(engines, lambda engine: engine.tokens_generated(), patience)


async def with_each(
    engines: Sequence[RemoteEngine], step: Callable[[RemoteEngine], Awaitable[Any]], patience: Patience
) -> None:
    """Takes a step with all living engines at once. One that cannot take it, or not in time, is failed."""

    async def attempt(engine: RemoteEngine) -> None:
        task = asyncio.ensure_future(step(engine))
        try:
            if not await patience.wait_for_any([task]):
                engine.fail(f"took no weights for {patience.seconds():g} s.")
            elif error := task.exception():
                engine.fail(f"lost a weight update: {error}")
        finally:
            task.cancel()

    await asyncio.gather(*(attempt(engine) for engine in engines if not engine.failure))


def _in_chain_order(engines: Sequence[RemoteEngine]) -> list[RemoteEngine]:
    """The living ones, with each machine's together, so that a parcel enters and leaves each machine once."""
    return sorted((engine for engine in engines if not engine.failure), key=lambda engine: engine.machine)


async def _gather_or_cancel(*calls: Awaitable[Any]) -> list[Any]:
    """Their results. The first failure cancels the rest, which would wait for the one that failed."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

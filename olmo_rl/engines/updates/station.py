"""One process's place in a chain: each parcel comes in on one gloo link, and goes on by the next while it arrives."""

import asyncio
from typing import Any

from torch import Tensor

from olmo_rl.distributed.transport import GlooReceiver, GlooSender
from olmo_rl.errors import RunError
from olmo_rl.processes.threads import on_daemon_thread

PIECE_BYTES = 2**20
"""Each station delays a parcel by one piece, so a long chain takes little longer than a short one."""


class Station:
    """The learner's has no inlet, and the last engine's no outlet.

    After a failure or a cancellation, the whole chain must be linked anew. A thread that still waits on an old link is
    left to fail by itself.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._inlet: GlooReceiver | None = None
        self._outlet: GlooSender | None = None

    def unlink(self) -> None:
        self._inlet = self._outlet = None

    def open_outlet(self) -> dict[str, Any]:
        """Returns what the next station needs to `link`."""
        self._outlet = GlooSender(self._address, receivers=1)
        return self._outlet.init_info

    async def link(self, upstream: dict[str, Any] | None) -> None:
        """Joins the outlet of the station before, and waits for the next to join ours."""

        async def join_upstream() -> None:
            if upstream is not None:
                self._inlet = await on_daemon_thread(lambda: GlooReceiver(**upstream, rank=1, address=self._address))

        try:
            await asyncio.gather(join_upstream(), *([on_daemon_thread(self._outlet.connect)] if self._outlet else []))
        except RuntimeError as error:
            raise RunError(f"A link for weights could not be made: {error}") from None

    async def pass_on(self, buffer: Tensor) -> None:
        """Fills the buffer from the inlet, if there is one, and sends it by the outlet, if there is one."""
        inlet, outlet = self._inlet, self._outlet
        try:
            await on_daemon_thread(lambda: _pass_on(buffer, inlet, outlet))
        except RuntimeError as error:
            raise RunError(f"A link for weights broke: {error}") from None


def _pass_on(buffer: Tensor, inlet: GlooReceiver | None, outlet: GlooSender | None) -> None:
    pieces = buffer.split(PIECE_BYTES)
    arrivals = [inlet.start_receiving(piece, tag) for tag, piece in enumerate(pieces)] if inlet else []
    departures = []
    for tag, piece in enumerate(pieces):
        if inlet is not None:
            arrivals[tag].wait()
        if outlet is not None:
            departures.append(outlet.start_sending(piece, tag))
    for departure in departures:
        departure.wait()

"""Several engines as one. It places requests, moves them when an engine dies or stalls, and restarts that engine.

A ValueError from an engine is a refusal, which goes to the caller. Any other error means that the engine is lost.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from olmo_rl.distributed.buckets import fan_out
from olmo_rl.engines.protocol import Engine, Request
from olmo_rl.errors import RunError
from olmo_rl.types import Completion, Weights

log = logging.getLogger(__name__)


# Waits are counted in ticks, not read from a clock: time during which this process was itself suspended is no stall.
_TICKS = 10
_CLOSE_SECONDS = 15.0


@dataclass(eq=False, slots=True)
class _Flight:
    request: Request
    """Its `partial` holds the last known tokens."""
    result: asyncio.Future[tuple[Completion, ...]]
    task: asyncio.Task[tuple[Completion, ...]] | None = None


@dataclass(eq=False, slots=True)
class _Member:
    """One life of one engine."""

    index: int
    engine: Engine
    lost: asyncio.Future[str]
    flights: dict[str, _Flight] = field(default_factory=dict)
    load: int = 0
    tokens: int = 0
    has_weights: bool = False
    evacuated: asyncio.Event = field(default_factory=asyncio.Event)


class EnginePool:
    """An `Engine` over the engines that `factories` make. No call waits on one for longer than `stall_seconds`."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Engine]],
        *,
        takes_turns: bool = False,
        deterministic: bool = False,
        stall_seconds: float = 180.0,
        max_restarts: int = 8,
        dtype: torch.dtype | None = None,
        site: contextlib.AbstractAsyncContextManager[Any] | None = None,
    ) -> None:
        """Weights travel as `dtype`. `site` is what the engines need, held from `start` to `close`."""
        self.takes_turns = takes_turns
        """Engine and learner share cores or a GPU, so the pool should be paused while the learner trains."""
        self.deterministic = deterministic
        """There is one embedded engine, in this process."""
        self.restarts = 0
        self._factories = factories
        self._stall_seconds = stall_seconds
        self._max_restarts = max_restarts
        self._dtype = dtype
        self._site = site
        self._members: list[_Member] = []
        self._flights: dict[str, _Flight] = {}
        self._held: dict[str, _Flight] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._retiring: dict[int, asyncio.Task[None]] = {}
        self._resources = contextlib.AsyncExitStack()
        self._version: int | None = None
        self._past_tokens = 0
        self._paused = self._publishing = False
        self._ended: str | None = None

    @property
    def needs_weights(self) -> bool:
        """A restarted engine waits for `publish`. Publishing the current version again disturbs no other engine."""
        return self._version is not None and any(not member.has_weights for member in self._members)

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            if self._site is not None:
                await self._resources.enter_async_context(self._site)
            started = [self._loop.create_future() for _ in self._factories]
            self._keepers = [asyncio.create_task(self._keep(index, first)) for index, first in enumerate(started)]
            await asyncio.gather(*started)
        except BaseException:
            await self.close()
            raise

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        if self._ended:
            raise RunError(self._ended)
        if request.id in self._flights:
            raise ValueError(f"Request '{request.id}' is already under way.")
        flight = self._flights[request.id] = _Flight(request, asyncio.get_running_loop().create_future())
        self._held[request.id] = flight
        self._place()
        try:
            return await flight.result
        finally:
            del self._flights[request.id]
            self._held.pop(request.id, None)
            if flight.task is not None:
                flight.task.cancel()

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        """Answers even when the pool has given up, so that a failing run can still save its tokens."""
        await self._ask_all(self._note_partials)
        for member in self._members:
            if member.lost.done():
                await member.evacuated.wait()
        return {
            name: flight.request.partial or (Completion(),) * len(flight.request.seeds)
            for name, flight in self._flights.items()
        }

    async def pause(self) -> None:
        self._paused = True
        await self._ask_all(lambda member: member.engine.pause())

    async def resume(self) -> None:
        self._paused = False
        await self._ask_all(lambda member: member.engine.resume())

    async def tokens_generated(self) -> int:
        await self._ask_all(self._note_tokens)
        return self._past_tokens + sum(member.tokens for member in self._members)

    def publish(self, version: int, weights: Weights) -> None:
        members = [member for member in self._members if not member.lost.done()]
        if version == self._version:
            members = [member for member in members if not member.has_weights] or members
        self._publishing = True
        try:
            receivers = [functools.partial(member.engine.publish, version) for member in members]
            errors = fan_out(weights, receivers, dtype=self._dtype, patience=self._stall_seconds)
        finally:
            self._publishing = False
        for member, error in zip(members, errors, strict=True):
            if error is None:
                member.has_weights = True
            elif not isinstance(error, ValueError):
                self._loop.call_soon_threadsafe(self._lose, member, error)
        for error in errors:
            if isinstance(error, ValueError):
                raise error
        if self._ended:
            raise RunError(self._ended)
        self._version = version
        self._loop.call_soon_threadsafe(self._place)

    async def close(self) -> None:
        self._end("The engines are closed.")
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*self._retiring.values())
        await self._resources.aclose()

    def _place(self) -> None:
        """Gives each held request, oldest first, to the engine with the fewest unfinished samples."""
        serving = [member for member in self._members if member.has_weights and not member.lost.done()]
        if not serving or self._ended:
            return
        held, self._held = self._held, {}
        for name, flight in held.items():
            member = min(serving, key=lambda member: member.load)
            member.flights[name] = flight
            member.load += len(flight.request.seeds)
            flight.task = asyncio.create_task(member.engine.generate(flight.request))
            flight.task.add_done_callback(functools.partial(self._land, member, flight))

    def _land(self, member: _Member, flight: _Flight, task: asyncio.Task[tuple[Completion, ...]]) -> None:
        error = None if task.cancelled() else task.exception()
        if task.cancelled():
            if not flight.result.done():
                return self._lose(member, "it dropped a request")
        elif error is not None and not isinstance(error, ValueError):
            return self._lose(member, error)
        if member.flights.get(flight.request.id) is flight:
            del member.flights[flight.request.id]
        member.load -= len(flight.request.seeds)
        if flight.result.done():
            return
        if error is not None:
            flight.result.set_exception(error)
        else:
            flight.request = replace(flight.request, partial=task.result())
            flight.result.set_result(task.result())

    async def _keep(self, index: int, first: asyncio.Future[None]) -> None:
        """Runs one engine, life after life."""
        while True:
            try:
                cause = await self._live(index, first)
            except Exception as error:
                if not first.done():
                    return first.set_exception(error)
                cause = str(error) or repr(error)
            finally:
                first.cancel()
            if self._ended:
                return
            if self.restarts >= self._max_restarts:
                return self._end(
                    f"An engine failed after {self.restarts} restarts, all that engine.max_restarts allows: {cause}"
                )
            self.restarts += 1
            log.warning("Restarting engine %d (%d of %d): %s", index, self.restarts, self._max_restarts, cause)

    async def _live(self, index: int, first: asyncio.Future[None]) -> str:
        """Starts an engine, and returns why it was lost."""
        member = _Member(index, self._factories[index](), self._loop.create_future())
        try:
            await member.engine.start()
            # A new list, because the learner's thread reads it.
            self._members = sorted([*self._members, member], key=lambda member: member.index)
            if self._paused:
                await self._ask(member, member.engine.pause())
            if not first.done():
                first.set_result(None)
            await self._watch(member)
            return member.lost.result()
        finally:
            self._lose(member, "it was closed")
            retiring = asyncio.create_task(self._retire(member))
            self._retiring[index] = retiring
            await asyncio.shield(retiring)

    async def _watch(self, member: _Member) -> None:
        """Returns once the engine is lost. One that has work to do must draw tokens, and any must answer."""
        idle = seen = 0
        while not member.lost.done():
            await asyncio.wait([member.lost], timeout=self._stall_seconds / _TICKS)
            await self._ask(member, self._note_tokens(member))
            due = member.flights and not self._paused and not self._publishing
            idle = idle + 1 if due and member.tokens == seen else 0
            seen = member.tokens
            if idle > _TICKS:
                self._lose(member, f"it drew no token for {self._stall_seconds:g} s")

    async def _retire(self, member: _Member) -> None:
        """Closes a lost engine, and moves its requests to the others."""
        # Closing comes first: from then on a proxy does not wait for its engine, and gives the last known tokens.
        closing = asyncio.create_task(member.engine.close())
        await asyncio.sleep(0)
        if not self._ended:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._note_partials(member), self._stall_seconds / _TICKS)
        for flight in member.flights.values():
            if flight.task is not None:
                flight.task.cancel()
        self._members = [other for other in self._members if other is not member]
        self._past_tokens += member.tokens
        self._held = {name: flight for name, flight in member.flights.items() if not flight.result.done()} | self._held
        self._place()
        member.evacuated.set()
        try:
            await asyncio.wait_for(closing, max(self._stall_seconds, _CLOSE_SECONDS))
        except Exception as error:
            log.warning("Engine %d did not close cleanly: %r", member.index, error)

    async def _note_partials(self, member: _Member) -> None:
        flights = dict(member.flights)
        for name, partial in (await member.engine.partials()).items():
            if (flight := flights.get(name)) and not flight.result.done():
                flight.request = replace(flight.request, partial=partial)

    async def _note_tokens(self, member: _Member) -> None:
        member.tokens = await member.engine.tokens_generated()

    async def _ask_all(self, call: Callable[[_Member], Coroutine[Any, Any, None]]) -> None:
        members = [member for member in self._members if not member.lost.done()]
        await asyncio.gather(*(self._ask(member, call(member)) for member in members))

    async def _ask(self, member: _Member, call: Coroutine[Any, Any, None]) -> None:
        """Waits until a call ends or its engine is lost."""
        task = asyncio.create_task(call)
        awaited: list[asyncio.Future[Any]] = [task, member.lost]
        try:
            ticks = 0
            while ticks < _TICKS and not task.done() and not member.lost.done():
                await asyncio.wait(awaited, timeout=self._stall_seconds / _TICKS, return_when=asyncio.FIRST_COMPLETED)
                # An engine may stand still for as long as the learner takes to gather. `fan_out` bounds the rest.
                ticks = 0 if self._publishing else ticks + 1
            if not task.done():
                self._lose(member, f"it did not answer for {self._stall_seconds:g} s")
            elif error := task.exception():
                self._lose(member, error)
        finally:
            task.cancel()

    def _lose(self, member: _Member, cause: BaseException | str) -> None:
        if not member.lost.done():
            member.lost.set_result(str(cause) or repr(cause))

    def _end(self, message: str) -> None:
        self._ended = self._ended or message
        for flight in self._flights.values():
            if not flight.result.done():
                flight.result.set_exception(RunError(self._ended))

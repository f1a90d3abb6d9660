"""Several engines as one. It places requests, moves them when an engine dies or stalls, and restarts that engine."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from olmo_rl.engines.member import Member, OpenRequest
from olmo_rl.engines.patience import Patience
from olmo_rl.engines.protocol import CacheUse, Engine, Request
from olmo_rl.engines.updates.direct import DirectPublisher, Publisher
from olmo_rl.errors import RunError
from olmo_rl.types import Completion, Weights

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_START_ATTEMPTS = 3
"""An engine that has never run and fails this often has a fault that more restarts would only hide for longer."""
_CLOSE_SECONDS = 15.0
_SESSIONS_REMEMBERED = 100_000


class EnginePool:
    """An `Engine` over the engines that `factories` make. No call waits on one for longer than `stall_seconds`.

    pool = EngineConfig(count=2).build(hf_config, folder, max_length=1024)
    await pool.start()
    await asyncio.to_thread(pool.publish, 0, weights)
    completions = await pool.generate(Request("first", prompt, seeds=(0, 1), sampling=Sampling(64)))
    await pool.close()
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], Engine]],
        *,
        takes_turns: bool = False,
        deterministic: bool = False,
        stall_seconds: float = 180.0,
        max_restarts: int = 8,
        publisher: Publisher | None = None,
        site: contextlib.AbstractAsyncContextManager[Any] | None = None,
    ) -> None:
        """`publisher` brings weights to the engines. `site` is what they need, held from `start` to `close`."""
        self.takes_turns = takes_turns
        """Engine and learner share cores or a GPU, so the pool should be paused while the learner trains."""
        self.deterministic = deterministic
        """There is one embedded engine, in this process."""
        self.restarts = 0
        self._factories = factories
        self._patience = Patience(stall_seconds)
        self._max_restarts = max_restarts
        self.publisher = publisher or DirectPublisher()
        self._site = site
        self._resources = contextlib.AsyncExitStack()

        self._members: list[Member] = []
        """Replaced, never changed in place, because the learner's thread reads it."""
        self._supervisors: list[asyncio.Task[None]] = []
        self._retiring: dict[int, asyncio.Task[None]] = {}
        self._open: dict[str, OpenRequest] = {}
        self._unplaced: dict[str, OpenRequest] = {}
        self._engine_of_session: dict[str, int] = {}

        self._version: int | None = None
        self._tokens_of_lost_engines = 0
        self._paused = self._publishing = self._is_giving_up = False
        self._failure: str | None = None

    @property
    def needs_weights(self) -> bool:
        """A restarted engine waits for `publish`. Publishing the current version again disturbs no other engine."""
        return self._version is not None and any(not member.has_weights for member in self._members)

    @property
    def failure(self) -> str | None:
        """Why no request will be served any more, if so."""
        return self._failure

    def hurry_when(self, condition: Callable[[], bool]) -> None:
        """While it holds, as after SIGTERM, a frozen engine is given up within seconds. Any thread may call it."""
        self._patience.must_hurry = condition

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            if self._site is not None:
                await self._resources.enter_async_context(self._site)
            first_starts = [self._loop.create_future() for _ in self._factories]
            for index, first_start in enumerate(first_starts):
                self._supervisors.append(asyncio.create_task(self._supervise(index, first_start)))
            await asyncio.gather(*first_starts)
        except BaseException:
            await self.close()
            raise

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        if self._failure:
            raise RunError(self._failure)
        if request.id in self._open:
            raise ValueError(f"Request '{request.id}' is already under way.")
        opened = OpenRequest(request, asyncio.get_running_loop().create_future())
        self._open[request.id] = self._unplaced[request.id] = opened
        self._place_requests()
        try:
            return await opened.result
        finally:
            if not self._failure:  # Otherwise `partials` keeps its tokens, for the failing run's last save.
                del self._open[request.id]
            self._unplaced.pop(request.id, None)
            if opened.task is not None:
                opened.task.cancel()

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        """Answers even when the pool has given up, so that a failing run can still save its tokens."""
        await self._ask_all(Member.fetch_partials)
        for member in self._members:
            if member.lost.done():
                await member.requests_moved.wait()
        partials = {}
        for name, opened in self._open.items():
            partials[name] = opened.request.partial or (Completion(),) * len(opened.request.seeds)
        return partials

    async def pause(self) -> None:
        self._paused = True
        await self._ask_all(lambda member: member.engine.pause())

    async def resume(self) -> None:
        if self._is_giving_up:
            return
        self._paused = False
        await self._ask_all(lambda member: member.engine.resume())

    async def tokens_generated(self) -> int:
        await self._ask_all(Member.fetch_token_count)
        return self._tokens_of_lost_engines + sum(member.tokens_generated for member in self._members)

    async def cache_use(self) -> CacheUse:
        """The fullest engine's peak, and the pre-emptions of all."""
        uses = await self._ask_all(lambda member: member.engine.cache_use())
        return CacheUse(max((use.peak for use in uses), default=0.0), sum(use.preemptions for use in uses))

    def publish(self, version: int, weights: Weights) -> None:
        members = self._living_members()
        newcomers = [member for member in members if not member.has_weights]
        if version == self._version and newcomers:
            members = newcomers
        self._publishing = True
        try:
            errors = self.publisher.publish(version, weights, [member.engine for member in members], self._patience)
        finally:
            self._publishing = False

        refusals = []
        for member, error in zip(members, errors, strict=True):
            if error is None:
                member.has_weights = True
            elif isinstance(error, ValueError):
                refusals.append(error)
            else:
                self._loop.call_soon_threadsafe(member.lose, error)
        if refusals:
            raise refusals[0]
        if self._failure:
            raise RunError(self._failure)
        self._version = version
        self._loop.call_soon_threadsafe(self._place_requests)

    async def close(self) -> None:
        self._give_up("The engines are closed.")
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        await asyncio.gather(*self._retiring.values())
        await self._resources.aclose()

    def _living_members(self) -> list[Member]:
        return [member for member in self._members if not member.lost.done()]

    async def _ask_all(self, call: Callable[[Member], Coroutine[Any, Any, T]]) -> list[T]:
        """The answers of those that gave one."""
        answers = await asyncio.gather(*(member.ask(call(member)) for member in self._living_members()))
        return [answer for answer in answers if answer is not None]

    def _place_requests(self) -> None:
        """Gives each waiting request to an engine, oldest first."""
        serving = {member.index: member for member in self._living_members() if member.has_weights}
        if not serving or self._failure:
            return
        waiting, self._unplaced = self._unplaced, {}
        for opened in waiting.values():
            self._choose_engine(serving, opened.request.session).submit(opened)

    def _choose_engine(self, serving: dict[int, Member], session: str | None) -> Member:
        """The one whose cache has the session's earlier turns, or else that with the fewest unfinished samples."""
        least_busy = min(serving.values(), key=lambda member: member.unfinished_samples)
        if session is None:
            return least_busy
        chosen = serving.get(self._engine_of_session.pop(session, -1), least_busy)
        self._engine_of_session[session] = chosen.index
        # Nobody tells us when a session ends, so the one that was used longest ago is forgotten.
        if len(self._engine_of_session) > _SESSIONS_REMEMBERED:
            del self._engine_of_session[next(iter(self._engine_of_session))]
        return chosen

    async def _supervise(self, index: int, first_start: asyncio.Future[None]) -> None:
        """Runs one engine, life after life. `first_start` is settled when it first serves, or never will."""
        lives = 0
        while True:
            lives += 1
            try:
                cause = await self._run_one_life(index, first_start)
            except Exception as error:
                cause = str(error) or repr(error)
                is_hopeless = isinstance(error, ValueError) or lives == FIRST_START_ATTEMPTS
                if not first_start.done() and (is_hopeless or self.restarts >= self._max_restarts):
                    return first_start.set_exception(error)
            except asyncio.CancelledError:
                first_start.cancel()
                raise
            if self._failure:
                break
            if self.restarts >= self._max_restarts:
                await self._gather_last_tokens()
                self._give_up(
                    f"An engine failed after {self.restarts} restarts, all that engine.max_restarts allows: {cause}"
                )
                break
            self.restarts += 1
            summary = cause.splitlines()[0]  # The rest quotes its output, which is in the log.
            log.warning("Restarting engine %d (%d of %d): %s", index, self.restarts, self._max_restarts, summary)
        if not first_start.done():
            first_start.set_exception(RunError(self._failure))

    async def _run_one_life(self, index: int, first_start: asyncio.Future[None]) -> str:
        """Starts an engine, and returns why it was lost."""
        member = Member(index, self._factories[index](), self._patience, lambda: self._publishing)
        try:
            await member.engine.start()
            self._members = sorted([*self._members, member], key=lambda member: member.index)
            if self._paused:
                await member.ask(member.engine.pause())
            if not first_start.done():
                first_start.set_result(None)
            return await member.watch(lambda: self._paused)
        finally:
            member.lose("it was closed")
            retiring = self._retiring[index] = asyncio.create_task(self._retire(member))
            await asyncio.shield(retiring)

    async def _retire(self, member: Member) -> None:
        """Closes a lost engine, and moves its requests to the others."""
        # Closing comes first: from then on a proxy does not wait for its engine, and gives the last known tokens.
        closing = asyncio.create_task(member.engine.close())
        await asyncio.sleep(0)
        unfinished = await member.take_back_requests(with_tokens=not self._failure)
        self._members = [other for other in self._members if other is not member]
        self._tokens_of_lost_engines += member.tokens_generated
        self._unplaced = unfinished | self._unplaced
        self._place_requests()
        member.requests_moved.set()
        try:
            await asyncio.wait_for(closing, max(self._patience.seconds(), _CLOSE_SECONDS))
        except Exception as error:
            log.warning("Engine %d did not close cleanly: %r", member.index, error)

    async def _gather_last_tokens(self) -> None:
        """Giving up cancels the requests of the engines that still work, which then discard their tokens."""
        self._is_giving_up = True
        await self.pause()
        await self.partials()

    def _give_up(self, message: str) -> None:
        self._failure = self._failure or message
        for opened in self._open.values():
            if not opened.result.done():
                opened.result.set_exception(RunError(self._failure))

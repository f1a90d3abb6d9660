"""One life of one engine in a pool: the requests that it holds, and whether it still works."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from olmo_rl.engines.patience import Patience
from olmo_rl.engines.protocol import Engine, Request
from olmo_rl.types import Completion

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class OpenRequest:
    """A request that has not returned. It outlives the engines that it is given to."""

    request: Request
    """Its `partial` holds the last known tokens."""
    result: asyncio.Future[tuple[Completion, ...]]
    task: asyncio.Task[tuple[Completion, ...]] | None = None
    """The call to the engine that has it now."""


class Member:
    """A ValueError from the engine is a refusal, which goes to the caller. Any other error means that it is lost."""

    def __init__(self, index: int, engine: Engine, patience: Patience, is_publishing: Callable[[], bool]) -> None:
        self.index, self.engine = index, engine
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Its result is the cause."""
        self.requests: dict[str, OpenRequest] = {}
        self.unfinished_samples = 0
        self.tokens_generated = 0
        self.has_weights = False
        self.requests_moved = asyncio.Event()
        """Set once it is lost, and the pool has taken back its requests."""
        self._patience, self._is_publishing = patience, is_publishing

    def submit(self, opened: OpenRequest) -> None:
        self.requests[opened.request.id] = opened
        self.unfinished_samples += len(opened.request.seeds)
        opened.task = asyncio.create_task(self.engine.generate(opened.request))
        opened.task.add_done_callback(functools.partial(self._on_reply, opened))

    def lose(self, cause: BaseException | str) -> None:
        if not self.lost.done():
            self.lost.set_result(str(cause) or repr(cause))

    async def ask(self, call: Coroutine[Any, Any, T]) -> T | None:
        """The call's result, or None if the engine is lost first. It is lost if it fails, or does not answer."""
        task = asyncio.create_task(call)
        try:
            # An engine may stand still for as long as the learner takes to gather. Publishing has its own limits.
            await self._patience.wait_for_any([task, self.lost], excused=self._is_publishing)
            if not task.done():
                self.lose(f"it did not answer for {self._patience.seconds():g} s")
            elif error := task.exception():
                self.lose(error)
            else:
                return task.result()
            return None
        finally:
            task.cancel()

    async def watch(self, is_paused: Callable[[], bool]) -> str:
        """Returns why the engine was lost. One that has work to do must draw tokens, and any must answer."""
        limit = self._patience.stall_seconds
        checks, idle_checks = 10, 0
        while not self.lost.done():
            before = self.tokens_generated
            await asyncio.wait([self.lost], timeout=limit / checks)
            await self.ask(self.fetch_token_count())
            should_draw = bool(self.requests) and not is_paused() and not self._is_publishing()
            idle_checks = idle_checks + 1 if should_draw and self.tokens_generated == before else 0
            if idle_checks > checks:
                self.lose(f"it drew no token for {limit:g} s")
        return self.lost.result()

    async def fetch_token_count(self) -> None:
        self.tokens_generated = await self.engine.tokens_generated()

    async def fetch_partials(self) -> None:
        """Brings each request's `partial` up to date."""
        asked_about = dict(self.requests)  # An id may be used again while we wait.
        for name, partial in (await self.engine.partials()).items():
            opened = asked_about.get(name)
            # Partial completions have no top tokens, so a request that wants them would begin again.
            if opened is not None and not opened.result.done() and not opened.request.top_logprobs:
                opened.request = replace(opened.request, partial=partial)

    async def take_back_requests(self, with_tokens: bool) -> dict[str, OpenRequest]:
        """The unfinished requests of an engine that is closing."""
        if with_tokens:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self.fetch_partials(), self._patience.seconds() / 10)
        unfinished = {}
        for name, opened in self.requests.items():
            if opened.task is not None:
                opened.task.cancel()
            if not opened.result.done():
                unfinished[name] = opened
        return unfinished

    def _on_reply(self, opened: OpenRequest, task: asyncio.Task[tuple[Completion, ...]]) -> None:
        error = None if task.cancelled() else task.exception()
        if task.cancelled() and not opened.result.done():
            return self.lose("it dropped a request")
        if error is not None and not isinstance(error, ValueError):
            return self.lose(error)

        if self.requests.get(opened.request.id) is opened:
            del self.requests[opened.request.id]
        self.unfinished_samples -= len(opened.request.seeds)
        if opened.result.done():  # The caller has gone.
            return
        if error is not None:
            opened.result.set_exception(error)
        else:
            opened.request = replace(opened.request, partial=task.result())
            opened.result.set_result(task.result())

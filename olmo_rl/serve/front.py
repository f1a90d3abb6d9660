"""Rank 0's second thread: the event loop, with the web server and the engines."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable

import uvicorn

from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import RunError, UsageError
from olmo_rl.serve.app import build_app
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.worker import Worker

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_EXPIRY_SECONDS = 600.0
"""How often expired checkpoints are looked for. One is never served past its time."""
_KEEP_ALIVE_SECONDS = 120
"""Longer than the SDK keeps a connection, so that it never sends on one that we are closing."""
_LAST_WORDS_SECONDS = 0.5


class Front:
    def __init__(self, backend: Backend, pool: EnginePool, listener: socket.socket, key: str) -> None:
        self._backend, self._pool, self._listener = backend, pool, listener
        config = uvicorn.Config(
            build_app(backend, key),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        self._web = uvicorn.Server(config)
        self._engines_started = asyncio.Event()
        self._stop_because: str | None = None
        self.failure: BaseException | None = None
        """What ended it, if it ended by itself."""

    def start(self, on_ready: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=(on_ready,), name="olmo-rl-serve", daemon=True)
        self._thread.start()

    def stop(self, reason: str) -> None:
        """Fails every open call with `reason`, and waits for the end. Any other thread may call it."""
        self._stop_because = self._stop_because or reason
        self._thread.join(60)

    def _run(self, on_ready: Callable[[], None]) -> None:
        try:
            asyncio.run(self._serve(on_ready))
        except BaseException as error:
            self.failure = error

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        web = asyncio.create_task(self._start_and_answer(on_ready))
        tasks = [web, asyncio.create_task(self._tend_engines()), asyncio.create_task(self._delete_expired())]
        try:
            while self._stop_because is None:
                ended, _ = await asyncio.wait(tasks, timeout=_TICK_SECONDS)
                for task in ended:  # None of them ends unless it fails.
                    raise task.exception() or RunError("The web server has ended.")
                self._backend.end_silent_sessions()
        except Exception as error:
            self._stop_because = f"The server has failed: {error}"
            raise
        finally:
            while self._backend.commits:
                await asyncio.sleep(_TICK_SECONDS)
            await asyncio.sleep(_TICK_SECONDS)  # For the calls that have just ended to take their results.
            self._backend.results.close(self._stop_because or "The server has stopped.")
            if self._web.started:
                await asyncio.sleep(_LAST_WORDS_SECONDS)  # For the polls that are on their way.
                self._web.should_exit = True
                await asyncio.wait([web], timeout=10)
            for task in tasks:
                task.cancel()
            await self._pool.close()

    async def _start_and_answer(self, on_ready: Callable[[], None]) -> None:
        await self._pool.start()
        self._engines_started.set()
        await self._backend.turns.learn(Worker.publish_base)
        # The pool hides an engine's failure behind restarts, so only a token proves that it can sample.
        await self._backend.turns.generate(Request("first", (0,), (0,), Sampling(1)))
        on_ready()
        await self._web.serve([self._listener])

    async def _tend_engines(self) -> None:
        await self._engines_started.wait()
        while self._pool.failure is None:
            if self._pool.needs_weights:  # One was restarted.
                await self._backend.turns.learn(Worker.publish_base)
            await asyncio.sleep(_TICK_SECONDS)
        raise RunError(self._pool.failure)

    async def _delete_expired(self) -> None:
        while True:
            try:
                await asyncio.to_thread(self._backend.store.delete_expired)
            except (RunError, UsageError, OSError) as error:
                log.warning("Expired checkpoints could not be deleted: %s", error)
            await asyncio.sleep(_EXPIRY_SECONDS)

"""Rank 0's second thread: the event loop, with the web server and the engines."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import RunError
from olmo_rl.serve.app import build_app
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.worker import Worker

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
        work = asyncio.create_task(self._work(on_ready))
        try:
            while self._stop_because is None and not work.done():
                await asyncio.wait([work], timeout=_TICK_SECONDS)
                self._backend.end_silent_sessions()
            if work.done():
                work.result()
        finally:
            self._backend.results.close(self._stop_because or "The server has failed. Its log says why.")
            if self._web.started:
                await asyncio.sleep(_LAST_WORDS_SECONDS)  # For the polls that are on their way.
                self._web.should_exit = True
                await asyncio.wait([work], timeout=10)
            work.cancel()
            await self._pool.close()

    async def _work(self, on_ready: Callable[[], None]) -> None:
        await self._pool.start()
        await self._backend.turns.learn(Worker.publish_base)
        upkeep = asyncio.create_task(self._keep_up())
        try:
            # The pool hides an engine's failure behind restarts, so only a token proves that it can sample.
            await self._backend.turns.generate(Request("first", (0,), (0,), Sampling(1)))
            on_ready()
            await self._web.serve([self._listener])
        finally:
            upkeep.cancel()

    async def _keep_up(self) -> None:
        expiry_due = 0.0
        while True:
            with contextlib.suppress(RunError):  # The clients' own calls meet the same fault, and are told.
                if self._pool.needs_weights:  # An engine was restarted.
                    await self._backend.turns.learn(Worker.publish_base)
                if time.monotonic() > expiry_due:
                    expiry_due = time.monotonic() + _EXPIRY_SECONDS
                    await asyncio.to_thread(self._backend.store.delete_expired)
            await asyncio.sleep(_TICK_SECONDS)

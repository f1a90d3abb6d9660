"""Calling a user's code from the event loop, so that nothing it does can block the loop or end the run."""

import asyncio
import contextlib
import inspect
import json
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any

from olmo_rl.data.imports import load_object
from olmo_rl.errors import UsageError
from olmo_rl.processes.background import BackgroundLoop

_ANSWER_SECONDS = 2.0


class CallFailed(Exception):
    """The user's code raised, or took too long. The message is one line, and `details` has any traceback."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details or message

    @staticmethod
    def from_error(error: BaseException) -> "CallFailed":
        kind = ServiceDown if _is_connection_error(error) else CallFailed
        return kind(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)).rstrip())


class ServiceDown(CallFailed):
    """What the call needed could not be reached. That says nothing of the model, which must not learn from it."""


class CallTimedOut(CallFailed):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"It did not return within {seconds:.3g} s.")


def load_users_object(path: str, kind: str) -> Any:
    try:
        return load_object(path)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"The {kind} {path} cannot be loaded: {type(error).__name__}: {error}") from None


def as_text(output: Any) -> str:
    """What a tool returned, as the model reads it."""
    if output is None:
        return ""
    if isinstance(output, str):
        return output
    try:
        return json.dumps(output, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # JSON has no form for a dict whose keys are tuples, or a list that holds itself.
        return str(output)


def named_arguments(function: Callable[..., Any], columns: Mapping[str, Any], **extras: Any) -> dict[str, Any]:
    """The columns that the function names, or all if it takes `**kwargs`, and the `extras` that it names."""
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(columns)
        elif name in columns:
            arguments[name] = columns[name]
        elif name in extras:
            arguments[name] = extras[name]
    return arguments


class SharedLoop:
    """Where all of the user's coroutines run: one loop, so they can share a client, but not the engines' loop."""

    def __init__(self) -> None:
        self._loop: BackgroundLoop | None = None

    async def call(self, awaitable: Awaitable[Any], seconds: float) -> Any:
        loop = self._loop = self._loop or BackgroundLoop("user-coroutines", _ANSWER_SECONDS)
        try:
            return await _result(loop.submit(_guarded(awaitable)), seconds)
        except CallTimedOut:
            # A coroutine that blocks would otherwise make every later call time out too.
            try:
                await _result(loop.submit(asyncio.sleep(0)), _ANSWER_SECONDS)
            except CallTimedOut:
                if self._loop is loop:
                    self._loop = None
            raise

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None


class Caller:
    """Makes one episode's calls. The plain ones all run on one thread, as a database connection may require."""

    def __init__(self, shared_loop: SharedLoop) -> None:
        self._shared_loop = shared_loop
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    async def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Raises `CallFailed`. A plain function that is out of time cannot be stopped: its thread is left behind."""
        if inspect.iscoroutinefunction(function):
            return await self._shared_loop.call(function(), seconds)
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._calls,), name="environment", daemon=True).start()
        result: Future[Any] = Future()
        self._calls.put((function, result))
        try:
            value = await _result(result, seconds)
        except CallTimedOut:
            self.close()
            raise
        if inspect.iscoroutine(value):  # As from a coroutine function behind a plain decorator.
            return await self._shared_loop.call(value, seconds)
        return value

    def close(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None


def _is_connection_error(error: BaseException | None) -> bool:
    """HTTP clients raise errors of their own, with the `ConnectionError` among their causes."""
    for _ in range(16):
        if error is None or isinstance(error, ConnectionError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ConnectionError)


def _serve(calls: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
    while (call := calls.get()) is not None:
        function, result = call
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except BaseException as error:  # Also `sys.exit()`.
                result.set_exception(CallFailed.from_error(error))


def is_our_cancellation(error: BaseException) -> bool:
    """Tells our cancelling of a call from a `CancelledError` that the user's code lets out, which is its failure."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if is_our_cancellation(error):
            raise
        raise CallFailed.from_error(error) from error


async def _result(future: Future[Any], seconds: float) -> Any:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
    raise CallTimedOut(seconds)

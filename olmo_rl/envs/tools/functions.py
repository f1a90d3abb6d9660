"""Python functions as tools: those that a config names, the built-in `python`, and an environment's own."""

import asyncio
import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from olmo_rl.chat.tool_formats import Schema
from olmo_rl.envs.tools import python
from olmo_rl.envs.tools.pool import ToolPool
from olmo_rl.envs.tools.signature import ToolSignature
from olmo_rl.envs.user_code import Caller, as_text
from olmo_rl.rewards.settings import CodeSettings
from olmo_rl.sandbox.watch import Limits
from olmo_rl.types import Prompt


class FunctionTool:
    """Runs in a worker process. This process loads the function only for its signature."""

    def __init__(self, name: str, path: str, function: Callable[..., Any], pool: ToolPool) -> None:
        self.name = name
        self._path = path
        self._signature = ToolSignature(name, function)
        self._pool = pool

    def schema(self, prompt: Prompt) -> Schema:
        return self._signature.schema(prompt)

    async def call(self, arguments: Mapping[str, Any], prompt: Prompt, seconds: float) -> str:
        return await self._pool.call(self._path, self._signature.bind(arguments, prompt), seconds)


class PythonTool:
    """Runs the model's program in the sandbox. Its limit is on CPU time, so a busy machine changes no result."""

    PATH = f"{python.__name__}:run_program"
    _NO_ROW = Prompt("", ())  # A row's column `code` is not the model's program.

    def __init__(self, name: str, pool: ToolPool, settings: CodeSettings) -> None:
        self.name = name
        self._signature = ToolSignature(name, python.python)
        self._pool = pool
        self._settings = settings
        self._places = asyncio.Semaphore(max(2, (os.cpu_count() or 1) // 2))

    def schema(self, prompt: Prompt) -> Schema:
        return self._signature.schema(self._NO_ROW)

    async def call(self, arguments: Mapping[str, Any], prompt: Prompt, seconds: float) -> str:
        bound = self._signature.bind(arguments, self._NO_ROW)
        bound |= {"limits": Limits(seconds, self._settings.memory_mb), "unconfined": self._settings.unconfined}
        async with self._places:
            # The sandbox holds the real limit. This one only ends a sandbox that is itself stuck.
            return await self._pool.call(self.PATH, bound, 10 * seconds + 60)


class EnvTool:
    """Runs beside its environment, whose state it may read and change."""

    def __init__(self, function: Callable[..., Any], caller: Caller) -> None:
        self.name: str = getattr(function, "__name__", repr(function))
        self._function = function
        self._signature = ToolSignature(self.name, function)
        self._caller = caller

    def schema(self, prompt: Prompt) -> Schema:
        return self._signature.schema(prompt)

    async def call(self, arguments: Mapping[str, Any], prompt: Prompt, seconds: float) -> str:
        # A copy, so that the tool changes neither its group's row nor the call that the transcript holds.
        call = functools.partial(self._function, **copy.deepcopy(self._signature.bind(arguments, prompt)))
        return as_text(await self._caller.call(call, seconds))

"""The tools that a config names, and a row's choice among them."""

import functools
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from olmo_rl.envs.settings import PYTHON_TOOL, EnvSettings
from olmo_rl.envs.tools.functions import FunctionTool, PythonTool
from olmo_rl.envs.tools.pool import ToolPool
from olmo_rl.envs.tools.protocol import Tool
from olmo_rl.envs.user_code import load_users_object
from olmo_rl.errors import RunError, UsageError, require_extra, suggest
from olmo_rl.rewards.settings import CodeSettings
from olmo_rl.sandbox.runner import Sandbox

if TYPE_CHECKING:
    from olmo_rl.envs.tools.mcp_server import McpServer


class Toolbox:
    def __init__(self, settings: EnvSettings, code: CodeSettings) -> None:
        paths = [PythonTool.PATH if path == PYTHON_TOOL else path for path in settings.tool_paths.values()]
        self._pool = ToolPool(paths, settings.tool_workers or max(2, min(8, (os.cpu_count() or 1) // 4)))
        self._has_functions = bool(paths)
        self._tools: dict[str, Tool] = {}
        for name, path in settings.tool_paths.items():
            if path == PYTHON_TOOL:
                _check_sandbox(code.unconfined)
                self._tools[name] = PythonTool(name, self._pool, code)
                continue
            function = load_users_object(path, "tool")
            if not callable(function) or isinstance(function, type):
                raise UsageError(f"data_loader.tools must name functions, and {path} is none.")
            self._tools[name] = FunctionTool(name, path, function, self._pool)

        self._servers: list[McpServer] = []
        if settings.mcp_servers:
            require_extra("mcp", "mcp", "data_loader.mcp_servers")
            from olmo_rl.envs.tools import mcp_server

            self._servers = [mcp_server.McpServer(address) for address in settings.mcp_servers]
        self._knows_all_tools = not self._servers

    def for_row(self, columns: Mapping[str, Any], where: str) -> list[Tool]:
        """Those that its `tools` column names, or all if it has none."""
        if not self._tools or columns.get("tools") in (None, ""):
            return list(self._tools.values())
        names = _names(columns["tools"], where)
        for name in names:
            if name not in self._tools and self._knows_all_tools:
                raise UsageError(f"{where}: data_loader.tools has no '{name}'. {suggest(name, self._tools)}")
        return [tool for name, tool in self._tools.items() if name in names]

    async def start(self) -> None:
        if self._has_functions:
            await self._pool.start()
        for server in self._servers:
            for tool in await server.start():
                if self._tools.setdefault(tool.name, tool) is not tool:
                    raise RunError(f"An MCP server has a tool '{tool.name}', and so has another source. Remove one.")
        self._knows_all_tools = True

    async def close(self) -> None:
        await self._pool.close()
        for server in self._servers:
            await server.close()


@functools.cache
def _check_sandbox(unconfined: bool) -> None:
    """Raises `UsageError` where programs cannot be confined."""
    Sandbox(unconfined=unconfined).close()


def _names(value: Any, where: str) -> list[str]:
    """A list, or in a table's cell its JSON or its names with commas between."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            value = [name.strip() for name in value.split(",")]
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise UsageError(f"{where}: the column `tools` must list the names of tools, not {value!r:.80}.")
    return value

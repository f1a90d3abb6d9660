"""The tools of an MCP server, through the official client."""

import asyncio
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mcp
from mcp.types import CONNECTION_CLOSED

from olmo_rl.chat.tool_formats import Schema
from olmo_rl.envs.user_code import CallFailed, CallTimedOut, ServiceDown, as_text
from olmo_rl.errors import RunError
from olmo_rl.types import Prompt

CONNECT_SECONDS = 120.0


@dataclass
class McpTool:
    name: str
    listed: Schema
    server: "McpServer"

    def schema(self, prompt: Prompt) -> Schema:
        return self.listed

    async def call(self, arguments: Mapping[str, Any], prompt: Prompt, seconds: float) -> str:
        return await self.server.call(self.name, dict(arguments), seconds)


class McpServer:
    """One connection, which all episodes share. After it is lost, the next call makes another."""

    def __init__(self, address: str) -> None:
        self._address = address
        # Messages and transcripts name it, and a URL may hold a key.
        self._label = re.sub(r"(?<=://)[^/]*@|\?.*", "", address) if "://" in address else address.split()[0]
        self._connection: asyncio.Task[None] | None = None
        self._client: asyncio.Future[mcp.Client]

    async def start(self) -> list[McpTool]:
        tools: list[McpTool] = []
        try:
            client, cursor = await self._connected(), None
            async with asyncio.timeout(CONNECT_SECONDS):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    for tool in page.tools:
                        listed = {"name": tool.name, "description": tool.description or ""}
                        tools.append(McpTool(tool.name, listed | {"parameters": tool.input_schema}, self))
                    if not (cursor := page.next_cursor):
                        return tools
        except (ServiceDown, mcp.MCPError, TimeoutError) as error:
            raise RunError(
                f"data_loader.mcp_servers: {str(error) or self._label + ' did not list its tools.'}"
            ) from None

    async def call(self, name: str, arguments: dict[str, Any], seconds: float) -> str:
        client = await self._connected()
        connection = self._connection
        try:
            result = await asyncio.wait_for(client.call_tool(name, arguments), seconds)
        except TimeoutError:
            raise CallTimedOut(seconds) from None
        except Exception as error:
            # The server has answered, if only to refuse the call.
            if isinstance(error, mcp.MCPError) and error.code != CONNECTION_CLOSED and not _is_gateway_error(error):
                raise CallFailed(error.message) from None
            if connection is not None and not connection.cancelling():
                connection.cancel()
            raise ServiceDown(f"The MCP server {self._label} is down: {_cause(error)}") from None
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise CallFailed(text)
        return text or as_text(result.structured_content)

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.cancel()
            await asyncio.wait([self._connection], timeout=10)

    async def _connected(self) -> mcp.Client:
        if self._connection is None or self._connection.done() or self._connection.cancelling():
            self._client = asyncio.get_running_loop().create_future()
            self._connection = asyncio.create_task(self._stay_connected(self._client))
        return await asyncio.shield(self._client)

    async def _stay_connected(self, opened: "asyncio.Future[mcp.Client]") -> None:
        """The client must be entered and left by one task."""
        cause = "the connection was closed"
        try:
            async with asyncio.timeout(CONNECT_SECONDS) as limit, mcp.Client(self._target()) as client:
                limit.reschedule(None)
                opened.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            cause = _cause(error)
        finally:
            if not opened.done():
                opened.set_exception(ServiceDown(f"The MCP server {self._label} cannot be reached: {cause}"))

    def _target(self) -> Any:
        if self._address.startswith(("http://", "https://")):
            return self._address
        if self._address.endswith(".py") and os.path.isfile(self._address):
            command = [sys.executable, self._address]
        else:
            command = shlex.split(self._address)
        return mcp.StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))


def _is_gateway_error(error: mcp.MCPError) -> bool:
    """The client reports an HTTP error, such as a proxy's 502 or a lost session's 404, as if the server had sent it."""
    return error.message in ("Server returned an error response", "Session terminated", "Not Found")


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__

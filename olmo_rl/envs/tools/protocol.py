"""What a session needs of a tool."""

from collections.abc import Mapping
from typing import Any, Protocol

from olmo_rl.chat.tool_formats import Schema
from olmo_rl.types import Prompt


class Tool(Protocol):
    name: str

    def schema(self, prompt: Prompt) -> Schema:
        """What the model is told. A parameter that the row fills is left out."""

    async def call(self, arguments: Mapping[str, Any], prompt: Prompt, seconds: float) -> str:
        """Raises `CallFailed`, whose message the model reads, or `ServiceDown`, which costs the episode its reward."""

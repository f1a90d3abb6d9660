"""The settings of episodes that have more than one turn."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from olmo_rl.data.imports import is_import_path
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_at_most
from olmo_rl.store.path_fields import PathKind, holds

PYTHON_TOOL = "python"


class _NamesNoScript:
    """Of an MCP server's address: a URL or a command is no file for a job to carry."""

    def __contains__(self, address: object) -> bool:
        return not re.fullmatch(r"[^\s:]+\.py", str(address))


@dataclass(kw_only=True)
class EnvSettings:
    """What answers the policy between its turns, and the limits of an episode. With none of it, there is one turn."""

    tools: list[str] | dict[str, str] = field(default_factory=list, metadata=holds(PathKind.FUNCTION))
    """Typed functions as "file.py:name" or "module:name", or the built-in "python". A section of keys renames them."""
    mcp_servers: list[str] = field(default_factory=list, metadata=holds(PathKind.FILE, builtin=_NamesNoScript()))
    """MCP servers whose tools the policy may call, each a URL, a Python file, or a command that speaks over stdio."""
    env: str | dict[str, str] | None = field(default=None, metadata=holds(PathKind.FUNCTION))
    """An `Env` class as "file.py:Name" or "module:Name". Or several by name, for a row's `env` column to pick."""
    tool_format: Literal["auto", "json", "olmo3", "tags", "inline"] = "auto"
    """How the model writes a call. `auto` is `olmo3` if the chat template knows that format, and otherwise `json`."""
    describe_tools: bool = True
    """Add the tools' descriptions to the prompt. Turn it off if the prompts explain them already."""
    max_turns: int = 8
    """The most replies of the policy in an episode. Calls in the last one are not run."""
    max_tool_calls: int | None = None
    """After this many calls in an episode, the model is told to answer."""
    max_tool_seconds: float | None = None
    """After this much time in tools in an episode, the model is told to answer."""
    call_seconds: float = 60.0
    """The time limit of one call to a tool or an environment. For `python`, it is CPU time."""
    max_turn_tokens: int | None = None
    """The longest single reply. `max_tokens` bounds all the replies together with what answers them."""
    max_output_tokens: int = 1024
    """A message that answers the policy is cut to this many tokens, or to half of what `max_tokens` has left."""
    tool_workers: int | None = None
    """Processes that run the tools, each any number of calls at once. By default a quarter of the cores, 2 to 8."""

    @property
    def has_turns(self) -> bool:
        return bool(self.env or self.tools or self.mcp_servers)

    @property
    def env_paths(self) -> dict[str, str]:
        """By the name that rows use. A lone class has the empty name."""
        if isinstance(self.env, str):
            return {"": self.env}
        return dict(self.env or {})

    @property
    def tool_paths(self) -> dict[str, str]:
        """By the name that the model calls."""
        if isinstance(self.tools, dict):
            return dict(self.tools)
        return {path.rpartition(":")[2].rpartition(".")[2]: path for path in self.tools}

    def validate(self) -> None:
        for name in ("max_turns", "max_tool_calls", "max_turn_tokens", "max_output_tokens", "tool_workers"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"data_loader.{name} must be at least 1, not {value}.")
        check_at_most(self, "data_loader.", tool_workers=1024)
        for name in ("call_seconds", "max_tool_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"data_loader.{name} must be above 0, not {value}.")
        for path in self.env_paths.values():
            if not is_import_path(path):
                raise UsageError(f"data_loader.env must name a class as file.py:Name or module:Name, not '{path}'.")
        for name, path in self.tool_paths.items():
            if path != PYTHON_TOOL and not is_import_path(path):
                raise UsageError(f"data_loader.tools takes 'python', file.py:name or module:name, not '{path}'.")
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise UsageError(f"A tool cannot be called '{name}'. Use letters, digits and '_'.")
        if len(self.tool_paths) < len(self.tools):
            raise UsageError("Two of data_loader.tools have one name. Give them as {name: function, ...}.")
        if any(not address.strip() for address in self.mcp_servers):
            raise UsageError("data_loader.mcp_servers has an empty entry. Give a URL, a Python file or a command.")
        if (self.tools or self.mcp_servers) and self.max_turns < 2:
            raise UsageError("data_loader.max_turns is 1, so no tool would ever run. Raise it, or remove the tools.")

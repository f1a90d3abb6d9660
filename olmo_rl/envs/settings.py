"""The settings of episodes that have more than one turn."""

import math
from dataclasses import dataclass, field

from olmo_rl.data.imports import is_import_path
from olmo_rl.errors import UsageError
from olmo_rl.store.path_fields import PathKind, holds


@dataclass(kw_only=True)
class EnvSettings:
    """What answers the policy between its turns, and the limits of an episode. With no `env`, it has one turn."""

    env: str | dict[str, str] | None = field(default=None, metadata=holds(PathKind.FUNCTION))
    """An `Env` class as "file.py:Name" or "module:Name". Or several by name, for a row's `env` column to pick."""
    max_turns: int = 8
    """The most replies of the policy in an episode."""
    max_turn_tokens: int | None = None
    """The longest single reply. `max_tokens` bounds all the replies together with what answers them."""
    max_output_tokens: int = 1024
    """A message that answers the policy is cut to this many tokens, or to half of what `max_tokens` has left."""
    call_seconds: float = 60.0
    """The time limit of one call to an environment."""

    @property
    def has_turns(self) -> bool:
        return bool(self.env)

    @property
    def env_paths(self) -> dict[str, str]:
        """By the name that rows use. A lone class has the empty name."""
        if isinstance(self.env, str):
            return {"": self.env}
        return dict(self.env or {})

    def validate(self) -> None:
        for name in ("max_turns", "max_turn_tokens", "max_output_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"data_loader.{name} must be at least 1, not {value}.")
        if not 0 < self.call_seconds < math.inf:
            raise UsageError(f"data_loader.call_seconds must be above 0, not {self.call_seconds}.")
        if self.max_turn_tokens is not None and not self.has_turns:
            raise UsageError("data_loader.max_turn_tokens needs data_loader.env. For a single reply, set max_tokens.")
        for path in self.env_paths.values():
            if not is_import_path(path):
                raise UsageError(f"data_loader.env must name a class as file.py:Name or module:Name, not '{path}'.")

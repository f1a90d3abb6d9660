"""The seam for other kinds of task."""

from typing import Protocol

from olmo_rl.engines.protocol import Request
from olmo_rl.types import Completion, Episode, Prompt


class Policy(Protocol):
    """The one thing that an environment may do with an engine."""

    async def generate(self, request: Request) -> tuple[Completion, ...]: ...


class Env(Protocol):
    async def rollout(self, prompt: Prompt, request: Request, engine: Policy) -> tuple[Episode, ...]:
        """One scored episode for each of the request's seeds."""

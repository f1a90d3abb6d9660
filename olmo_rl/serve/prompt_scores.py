"""The log-probs of a sample's prompt.

The learner computes them, whatever the engine. vLLM's own would be wrong wherever an adapter changes the head: it
gives the prompt's rows the adapters of the rows that it samples from.
"""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from olmo_rl.learner.shared_base import PromptScores
from olmo_rl.serve.turns import Turns
from olmo_rl.serve.worker import Worker, read_arrays

_GROUP_TOKENS = 2**16
"""A group takes no more prompts once it has this many tokens, so that training calls get their turn."""


@dataclass
class _Group:
    prompts: list[tuple[np.ndarray, int]] = field(default_factory=list)
    tokens: int = 0
    scores: asyncio.Task[list[PromptScores]] = field(init=False)


class PromptScorer:
    """Prompts that wait for the same adapter share a call, and so its packs and its ranks."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._open: dict[tuple[Path | None, int], _Group] = {}
        self._calling = asyncio.Lock()

    async def score(self, adapter: Path | None, prompt: tuple[int, ...], first: int, top: int) -> PromptScores:
        """The caller has checked the prompt's ids."""
        group = self._open.get((adapter, top))
        if group is None or group.tokens >= _GROUP_TOKENS:
            group = self._open[adapter, top] = _Group()
            group.scores = asyncio.create_task(self._call(adapter, top, group))
        place = len(group.prompts)
        group.prompts.append((np.array(prompt), first))
        group.tokens += len(prompt)
        return (await asyncio.shield(group.scores))[place]

    async def _call(self, adapter: Path | None, top: int, group: _Group) -> list[PromptScores]:
        async with self._calling:
            try:
                arrays, scale = ({}, 1.0) if adapter is None else await asyncio.to_thread(read_arrays, adapter)
            finally:
                if self._open.get((adapter, top)) is group:
                    del self._open[adapter, top]
            return await self._turns.learn(Worker.score_prompts, arrays, scale, group.prompts, top)

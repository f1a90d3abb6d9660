"""One prompt, one reply, one score."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from olmo_rl.engines.protocol import Request
from olmo_rl.envs.protocol import Policy
from olmo_rl.types import NON_FINITE_LOGPROB, Completion, Episode, Prompt


class Scorer(Protocol):
    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], texts: Sequence[str]
    ) -> tuple[Episode, ...]: ...


class SingleTurnEnv:
    def __init__(self, tokenizer: Any, scorer: Scorer) -> None:
        self._tokenizer = tokenizer
        self._scorer = scorer

    async def rollout(self, prompt: Prompt, request: Request, engine: Policy) -> tuple[Episode, ...]:
        completions = await engine.generate(request)
        # Only the reply is decoded, so an example answer in the prompt is never graded.
        texts = [self._tokenizer.decode(list(c.tokens), skip_special_tokens=True) for c in completions]
        episodes = await self._scorer.score(prompt, completions, texts)
        return tuple(
            episode
            if np.isfinite(episode.completion.logprobs).all()
            else dataclasses.replace(episode, masked=NON_FINITE_LOGPROB)
            for episode in episodes
        )

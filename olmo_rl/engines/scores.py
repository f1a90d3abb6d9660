"""The log-probs that a request asks for besides those of its sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from olmo_rl.engines.protocol import Request
from olmo_rl.types import Completion


class TopTokens(NamedTuple):
    """The likeliest tokens at each position, best first. An empty cell has a log-prob of minus infinity."""

    tokens: np.ndarray
    logprobs: np.ndarray

    @classmethod
    def empty(cls, positions: int, count: int) -> Self:
        return cls(np.zeros((positions, count), np.int32), np.full((positions, count), -np.inf, np.float32))


@dataclass(frozen=True, slots=True)
class ScoredCompletion(Completion):
    """What a request with a `scoring` returns. Its samples share the prompt's arrays."""

    top: TopTokens | None = None
    prompt_logprobs: np.ndarray | None = None
    """One for each of the prompt's tokens, and NaN where none was asked for."""
    prompt_top: TopTokens | None = None


class ScoreSheet:
    """Collects one request's scores as an engine computes them."""

    def __init__(self, request: Request) -> None:
        assert request.scoring is not None
        self.scoring = request.scoring
        self.prompt_logprobs = np.full(len(request.prompt), np.nan, np.float32)
        self.prompt_top = TopTokens.empty(len(request.prompt), self.scoring.prompt_top)
        self._drawn: list[list[tuple[Sequence[int], Sequence[float]]]] = [[] for _ in request.seeds]

    def note_draw(self, sample: int, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """The likeliest tokens of the distribution that a sample's next token came from."""
        self._drawn[sample].append((tokens, logprobs))

    def attach_to(self, completions: Sequence[Completion]) -> tuple[Completion, ...]:
        scoring, scored = self.scoring, []
        prompt_logprobs = None if scoring.prompt_from is None else self.prompt_logprobs
        prompt_top = self.prompt_top if scoring.prompt_top else None
        for completion, drawn in zip(completions, self._drawn, strict=True):
            top = None
            if scoring.top:
                tokens, logprobs = zip(*drawn[: len(completion.tokens)], strict=True)
                top = TopTokens(np.array(tokens, np.int32), np.array(logprobs, np.float32))
            sampled = (completion.tokens, completion.logprobs, completion.versions, completion.finish)
            scored.append(ScoredCompletion(*sampled, completion.routes, top, prompt_logprobs, prompt_top))
        return tuple(scored)

"""The likeliest tokens at each draw, for the requests that ask for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from olmo_rl.types import Completion


class TopTokens(NamedTuple):
    """A row for each position, best first. A token that could not be drawn has a log-prob of minus infinity."""

    tokens: np.ndarray
    logprobs: np.ndarray


@dataclass(frozen=True, slots=True)
class CompletionWithTop(Completion):
    top: TopTokens | None = None


class TopTokenLog:
    """Collects them for one request's samples."""

    def __init__(self, samples: int) -> None:
        self._draws: list[list[tuple[ArrayLike, ArrayLike]]] = [[] for _ in range(samples)]

    def note_draw(self, sample: int, tokens: ArrayLike, logprobs: ArrayLike) -> None:
        self._draws[sample].append((tokens, logprobs))

    def attach_to(self, completions: Sequence[Completion]) -> tuple[Completion, ...]:
        attached = []
        for part, draws in zip(completions, self._draws, strict=True):
            tokens, logprobs = zip(*draws[: len(part.tokens)], strict=True)  # An engine may run past a stop string.
            top = TopTokens(np.array(tokens, np.int32), np.array(logprobs, np.float32))
            attached.append(CompletionWithTop(part.tokens, part.logprobs, part.versions, part.finish, part.routes, top))
        return tuple(attached)

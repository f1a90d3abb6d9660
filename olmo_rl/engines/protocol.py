"""What the rest of the package may ask of an engine."""

from dataclasses import dataclass
from typing import Protocol

from olmo_rl.types import Completion, Weights


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn, and when a completion ends."""

    max_tokens: int
    temperature: float = 1.0
    """0 is greedy; its log-probs are those at temperature 1."""
    top_p: float = 1.0
    """Below 1, log-probs are those among the kept tokens."""
    stop_tokens: tuple[int, ...] = ()
    """The only ids that end a completion: an engine adds none of its own."""
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and all its samples, which go to one engine and share one prefill."""

    id: str
    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    """One for each sample, below 2**63."""
    sampling: Sampling
    partial: tuple[Completion, ...] = ()
    """Where each sample continues from, if not from the start. They count towards `max_tokens`."""
    urgent: bool = False
    """Served ahead of the other requests, which keep their tokens."""
    session: str | None = None
    """Requests of one session continue each other, as the turns of an episode do, so they go to one engine's cache."""
    adapter: str | None = None
    """The folder of a PEFT adapter that applies to this request alone. Engines cache it, so it must never change."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens, before `top_p` applies."""
    top_logprobs: int = 0
    """Above 0, each result is a `CompletionWithTop` that lists this many tokens at each draw. It takes no `partial`."""


@dataclass(frozen=True, slots=True)
class CacheUse:
    """How an engine's KV cache fared over some time."""

    peak: float = 0.0
    """The largest share of it that was in use."""
    preemptions: int = 0
    """How often a sample lost its place because the cache was full. Its tokens are kept, and computed again."""


class Engine(Protocol):
    """A policy that samples. All coroutines run on one event loop, and never block it."""

    async def start(self) -> None:
        """Gets ready for the first weights. Requests wait until those are published."""

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        """Finished completions, one for each seed, partial tokens included. Cancelling aborts the request."""

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        """The tokens so far of every request that has not returned, by id. While paused, none is missing."""

    async def pause(self) -> None:
        """Returns once no more tokens are drawn. Requests are kept, and new ones queue in order. Idempotent."""

    async def resume(self) -> None:
        """Undoes `pause`. Idempotent."""

    async def tokens_generated(self) -> int:
        """How many tokens it has drawn since `start`."""

    async def cache_use(self) -> CacheUse:
        """Since the last call."""

    def publish(self, version: int, weights: Weights) -> None:
        """Takes new weights between two decode steps. A paused engine stays paused.

        Blocks, and is called from the learner's thread, never the event loop's. It runs `weights.tensors()` exactly
        once, to the end, on that thread. Requests under way go on; later ones use no cache of an earlier version.
        """

    async def close(self) -> None:
        """Ends all that `start` began. Idempotent."""

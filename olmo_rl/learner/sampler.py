"""Sampling from a learner's current weights, for loops that have no `Trainer`."""

import asyncio
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from olmo_core.distributed.utils import get_rank, get_world_size

from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.engines.updates.adapters import merging_is_exact, unmerged
from olmo_rl.errors import RunError, UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.nn.hub import model_folder, stop_tokens
from olmo_rl.types import Completion

T = TypeVar("T")


class Sampler:
    """An embedded engine on each rank, with its own whole copy of the weights. Every rank makes the same calls.

    It follows the learner: after an `optim_step`, the next `sample` uses the new weights.

        sampler = Sampler(learner, seed=0)
        (completions,) = sampler.sample([prompt_tokens], samples=8, max_tokens=64)
    """

    def __init__(self, learner: Learner, *, seed: int = 0, max_sequences: int = 256, cache_tokens: int | None = None):
        model = learner.model_config
        self._learner, self._random = learner, np.random.default_rng(seed)
        self._stop_tokens = stop_tokens(model.source)
        self._version: int | None = None
        self._engine = engine = TorchEngine(
            model.engine_config(),
            model_folder(model.source, weights=False),
            dtype=learner.policy.dtype,
            device=learner.device,
            max_sequences=max_sequences,
            cache_tokens=cache_tokens,
        )
        _run(engine.start())
        self.close = weakref.finalize(self, lambda: _run(engine.close()))
        """Frees the engine now, rather than when the sampler is collected."""
        self.close.atexit = False

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_tokens: int,
        samples: int = 1,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop_tokens: Sequence[int] | None = None,
        stop_strings: Sequence[str] = (),
    ) -> list[tuple[Completion, ...]]:
        """The completions of each prompt, on every rank. By default they stop at the model's end-of-sequence ids."""
        if samples < 1 or isinstance(stop_strings, str):
            raise UsageError("samples must be at least 1, and stop_strings a list of strings.")
        stops = self._stop_tokens if stop_tokens is None else tuple(stop_tokens)
        sampling = Sampling(max_tokens, temperature, top_p, stops, tuple(stop_strings))
        requests = []
        for index, prompt in enumerate(prompts):
            tokens = np.asarray(prompt)
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise UsageError(f"Prompt {index} must be a flat, non-empty list of token ids.")
            seeds = self._random.integers(2**63, size=samples).tolist()
            requests.append(Request(str(index), tuple(tokens.tolist()), tuple(seeds), sampling))
        if self._version != self._learner.version:
            weights = self._learner.weights()
            if not merging_is_exact(self._learner.policy.dtype):
                weights = unmerged(weights)
            self._engine.publish(self._learner.version, weights)
            self._version = self._learner.version

        ranks = get_world_size()
        shares = self._exchange(_run(self._generate(requests[get_rank() :: ranks])))
        return [shares[index % ranks][index // ranks] for index in range(len(requests))]

    def _exchange(self, own: list[Any]) -> list[list[tuple[Completion, ...]]]:
        """Every rank's groups of completions. If any rank has an error in place of a group, all ranks raise."""
        errors = [result for result in own if isinstance(result, BaseException)]
        described = [(isinstance(error, UsageError), str(error)) for error in errors]
        for rank_errors in self._learner.ranks.gather(described, everyone=True):
            if errors:
                raise errors[0]
            for is_usage_error, text in rank_errors:
                raise UsageError(text) if is_usage_error else RunError(text)
        fields = [[_as_plain(completion) for completion in group] for group in own]
        shares = []
        for share in self._learner.ranks.gather(fields, everyone=True):
            shares.append([tuple(_from_plain(*values) for values in group) for group in share])
        return shares

    async def _generate(self, requests: list[Request]) -> list[Any]:
        """Errors are returned, so that every rank raises them."""
        # Requests that all queue before the first token is drawn give the same samples in every run.
        await self._engine.pause()
        results = asyncio.gather(*map(self._engine.generate, requests), return_exceptions=True)
        await asyncio.sleep(0)
        await self._engine.resume()
        return await results


def _as_plain(completion: Completion) -> tuple[Any, ...]:
    """As it can pass between ranks."""
    routes = [list(route) for route in completion.routes]
    return tuple(completion.tokens), tuple(completion.logprobs), tuple(completion.versions), completion.finish, routes


def _from_plain(tokens: Any, logprobs: Any, versions: Any, finish: Any, routes: list[list[int]]) -> Completion:
    return Completion(tokens, logprobs, versions, finish, tuple(map(bytes, routes)))


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    """On another thread, since the caller's may already run an event loop, as a notebook's does."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(asyncio.run, coroutine).result()
    finally:
        thread.shutdown(wait=False)

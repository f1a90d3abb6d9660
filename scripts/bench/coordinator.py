"""The real ledger, driver and engine pool over simulated engines: CPU time and memory a step. Prints JSON.

Lengths are log-normal, half of the groups are filtered, and the staleness bound is 4. The engines only wait, and hand
out completions made beforehand; there is no decoding or scoring. What then happens to a batch's tokens, which
grows with their number, is timed by batches.py.
"""

import argparse
import asyncio
import json
import random
import time
import tracemalloc
from collections.abc import Coroutine, Iterator, Sequence
from statistics import median
from types import SimpleNamespace
from typing import Any

from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.envs.environments import Environments
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.rollout.coordinator import Coordinator, Rules
from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.group import Workers
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.store.packed import Packed
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.types import Completion, Episode, Prompt

SAMPLES, BOUND, MAX_TOKENS, LENGTH_STEP = 16, 4, 16_384, 64
TOKENS_A_SECOND = 20_000
Replies = list[tuple[tuple[Completion, ...], int]]
"""Groups of completions, each with its longest length."""


class NoWeights:
    shapes: dict = {}

    def tensors(self) -> Iterator[Any]:
        return iter(())


class SimulatedEngine:
    def __init__(self, replies: Replies) -> None:
        self._replies, self._served = replies, 0

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        completions, longest = self._replies[request.seeds[0] % len(self._replies)]
        await asyncio.sleep(longest / TOKENS_A_SECOND)
        self._served += 1
        return completions

    async def tokens_generated(self) -> int:
        return self._served

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        return {}

    def publish(self, version: int, weights: NoWeights) -> None:
        list(weights.tensors())

    async def start(self) -> None:
        pass

    pause = resume = close = start


class CoinFlipScorer:
    def __init__(self) -> None:
        self._random = random.Random(0)

    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], texts: Sequence[str]
    ) -> tuple[Episode, ...]:
        has_signal = self._random.random() < 0.5
        return tuple(Episode(c, "", float(has_signal and index % 2)) for index, c in enumerate(completions))


def make_replies() -> Replies:
    rng = random.Random(0)
    ids, logprobs = [rng.randrange(150_000) for _ in range(MAX_TOKENS)], [-rng.random() for _ in range(MAX_TOKENS)]
    by_length = {
        n: Completion(Packed("i", ids[:n]), Packed("d", logprobs[:n]), Packed("i", [0] * n), "stop")
        for n in range(LENGTH_STEP, MAX_TOKENS + 1, LENGTH_STEP)
    }
    replies = []
    for _ in range(1000):
        typical = 2000 * rng.lognormvariate(0, 0.6)
        drawn = [min(MAX_TOKENS - 1, typical * rng.lognormvariate(0, 0.5)) for _ in range(SAMPLES)]
        lengths = [(int(n) // LENGTH_STEP + 1) * LENGTH_STEP for n in drawn]
        replies.append((tuple(by_length[n] for n in lengths), max(lengths)))
    return replies


async def drive(replies: Replies, engines: int, groups: int, steps: int) -> tuple[float, StepRollouts]:
    """The CPU seconds a step once the slots have filled, and the last step's rollouts."""
    prompts = [Prompt(str(index), (1,) * 200) for index in range(1000)]
    pool = EnginePool([lambda: SimulatedEngine(replies)] * engines)
    ledger = Ledger(PromptCursor(lambda epoch: range(len(prompts))), groups, BOUND)
    rules = Rules(Sampling(MAX_TOKENS), SAMPLES, max_useless_groups=32 * groups)
    no_decoding: Any = SimpleNamespace(renderer=SimpleNamespace(reply_text=lambda tokens, stop_tokens: ""))
    workers = Workers(pool, CoinFlipScorer(), Environments(EnvSettings()), no_decoding, MAX_TOKENS + 200)
    coordinator = Coordinator(ledger, prompts, workers, rules)
    await pool.start()
    await asyncio.to_thread(pool.publish, 0, NoWeights())
    marks = []
    for step in range(1, BOUND + steps + 2):
        await coordinator.wait_for_batch()
        rollouts = await coordinator.take_batch()
        await asyncio.to_thread(pool.publish, step, NoWeights())
        await coordinator.published()
        marks.append(time.process_time())
    await coordinator.close()
    await pool.close()
    return (marks[-1] - marks[BOUND]) / steps, rollouts


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run` would take the repr of the result, with all its tokens, when it restores the signal handler."""
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(coroutine)


def measure(replies: Replies, engines: int, groups: int, steps: int, repeats: int) -> dict[str, Any]:
    runs = [run(drive(replies, engines, groups, steps)) for _ in range(repeats)]
    seconds, rollouts = median(seconds for seconds, _ in runs), runs[-1][1]
    del runs
    tracemalloc.start()
    run(drive(replies, engines, groups, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    return {
        "engines": engines,
        "episodes_a_step": groups * SAMPLES,
        "cpu_seconds_a_step": round(seconds, 4),
        "share_of_a_60_second_step": round(seconds / 60, 5),
        "megabytes_without_tokens": round(peak / 2**20, 1),
        "tokens_in_the_batch": sum(len(e.completion.tokens) for group in rollouts.trained for e in group.episodes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    replies = make_replies()
    sizes = {"tenth": (6, 102), "full": (64, 1024)}
    print(json.dumps({name: measure(replies, *size, args.steps, args.repeats) for name, size in sizes.items()}))


if __name__ == "__main__":
    main()

"""Episodes a second with four turns and slow tools, against advancing the batch turn by turn. Prints JSON.

Both sides run the real service and embedded engine on the tiny model, with no training. Each of an episode's 3 calls
takes a log-normal time. In the baseline, no episode goes on until every call of the batch's turn has returned.
"""

import argparse
import asyncio
import json
import random
import time
from typing import Any

import olmo_rl as rl
from olmo_rl.data.imports import load_object

PROMPTS, SAMPLES, TURNS = 8, 8, 4
MEDIAN_SECONDS, SIGMA = 0.2, 1.0


class SlowTool(rl.Env):
    delays = random.Random(0)
    barrier: asyncio.Barrier | None = None

    def __init__(self) -> None:
        self.turns = 0

    async def step(self, message: Any) -> rl.EnvStep:  # type: ignore[override]
        self.turns += 1
        if self.turns == TURNS:
            return rl.EnvStep(done=True)
        await self._wait_for_the_batch()
        await asyncio.sleep(MEDIAN_SECONDS * self.delays.lognormvariate(0, SIGMA))
        await self._wait_for_the_batch()
        return rl.EnvStep("Done.")

    async def _wait_for_the_batch(self) -> None:
        if self.barrier is not None:
            await self.barrier.wait()


def episodes_a_second(steps: int, max_staleness: int, turn_by_turn: bool) -> float:
    path = f"{__file__}:SlowTool"
    env_class = load_object(path)  # The copy that the service will load, and not this script's.
    env_class.delays = random.Random(0)
    env_class.barrier = asyncio.Barrier(PROMPTS * SAMPLES) if turn_by_turn else None
    config = rl.RolloutConfig(
        PROMPTS, SAMPLES, 256, max_staleness=max_staleness, active_sampling=False, env=path, max_turn_tokens=8
    )
    model = rl.ModelConfig("tiny")
    data = rl.load_recipe("tiny").dataset.replace(verifier="passthrough")  # type: ignore[attr-defined]
    weights = rl.LearnerConfig().build(model).weights()
    with rl.RolloutService(config, data.build(rl.load_tokenizer("tiny")), model, steps=steps) as service:
        service.publish(weights)
        started = time.perf_counter()
        for _ in range(steps):
            batch = service.next_batch()
            assert all(len(episode.turns) == TURNS for group in batch.trained for episode in group.episodes)
            service.publish(weights)
        return steps * PROMPTS * SAMPLES / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    steps = parser.parse_args().steps
    baseline = episodes_a_second(steps, 0, turn_by_turn=True)
    result = {"turn_by_turn": {"episodes_a_second": round(baseline, 1)}}
    for max_staleness in (0, 1):
        rate = episodes_a_second(steps, max_staleness, turn_by_turn=False)
        result[f"staleness_{max_staleness}"] = {"episodes_a_second": round(rate, 1), "ratio": round(rate / baseline, 2)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()

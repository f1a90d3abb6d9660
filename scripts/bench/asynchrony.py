"""A simulation: trained tokens a second of the real rollout service at each staleness, against synchronous training.

The batch, the longest reply and the GPUs are those of olmo3-7b-math. The rest is assumed: log-normal lengths, a share
of useless groups, engines that are bound by an H100's memory bandwidth, and a learner at 40% of its peak. Prints JSON.
"""

import argparse
import asyncio
import json
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from olmo_rl import ModelConfig, RolloutConfig, RolloutService
from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import CacheUse, Request
from olmo_rl.envs.environments import Environments
from olmo_rl.recipes.cluster import olmo3_7b_math
from olmo_rl.types import Completion, Episode

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests.rollout import simulated_world

CHUNK = 256
"""One simulated token stands for this many."""
PARAMETERS, WINDOW, CACHE_BYTES = 7.3e9, 4096, 55 * 2**30
BYTES_A_SECOND, LEARNER_FLOPS = 0.7 * 3.35e12, 0.4 * 990e12
UPDATE_SECONDS, USELESS_SHARE, WARM_UP_STEPS = 3.0, 0.3, 8


def cache_bytes(tokens: int) -> int:
    """Three layers in four keep only their window."""
    return 2**17 * (tokens + 3 * min(tokens, WINDOW))


class Clock(simulated_world.VirtualLoop):
    def _jump(self, timeout: float) -> list[object]:
        self.now += timeout
        return []


@dataclass(eq=False)
class Group:
    lengths: list[int]
    """In chunks."""
    done: asyncio.Future[None]
    drawn: int = 0

    @property
    def rows(self) -> int:
        return sum(length > self.drawn for length in self.lengths)

    @property
    def cache_bytes(self) -> int:
        return self.rows * cache_bytes(CHUNK * self.drawn)


@dataclass
class Engine:
    """A step reads the weights and every running row's cache. Groups that do not fit in the cache wait."""

    random: random.Random
    median_tokens: int
    groups: list[Group] = field(default_factory=list)
    chunks: int = 0
    busy_seconds: float = 0.0
    version: int = 0
    stands_still: bool = False
    decoding: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        typical = self.median_tokens / CHUNK * self.random.lognormvariate(0, 0.6)
        lengths = [round(typical * self.random.lognormvariate(0, 0.5)) for _ in request.seeds]
        lengths = [min(max(1, length), request.sampling.max_tokens) for length in lengths]
        group, version = Group(lengths, asyncio.get_running_loop().create_future()), self.version
        self.groups.append(group)
        if self.decoding is None or self.decoding.done():
            self.decoding = asyncio.create_task(self._decode())
        await group.done
        return tuple(Completion((ord("a"),) * n, (0.0,) * n, (version,) * n, "stop") for n in lengths)

    async def _decode(self) -> None:
        while self.groups:
            if self.stands_still:
                await asyncio.sleep(0.5)
                continue
            running, cached = [], 0
            for group in self.groups:
                if running and cached + group.cache_bytes > CACHE_BYTES:
                    break
                running.append(group)
                cached += group.cache_bytes
            seconds = CHUNK * (2 * PARAMETERS + cached) / BYTES_A_SECOND
            await asyncio.sleep(seconds)
            self.busy_seconds += seconds
            for group in running:
                self.chunks += group.rows
                group.drawn += 1
                if not group.rows and not group.done.done():
                    group.done.set_result(None)
            self.groups = [group for group in self.groups if not group.done.done()]

    async def tokens_generated(self) -> int:
        return self.chunks

    async def cache_use(self) -> CacheUse:
        return CacheUse()

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        return {}

    async def _nothing(self) -> None:
        pass

    start = pause = resume = close = _nothing


class Scorer:
    def __init__(self, chance: random.Random) -> None:
        self._chance, self._is_useless = chance, {}

    async def score(self, prompt: SimpleNamespace, completions: list[Completion], texts: list[str]) -> tuple:
        is_useless = self._is_useless.setdefault(prompt.id, self._chance.random() < USELESS_SHARE)
        rewards = [0.0 if is_useless else self._chance.random() for _ in texts]
        return tuple(map(Episode, completions, texts, rewards))

    start = close = Engine._nothing


class SimulatedService(RolloutService):
    def __init__(self, config: RolloutConfig, engines: list[Engine], chance: random.Random) -> None:
        self._simulated, self._chance = engines, chance
        dataset = simulated_world.Dataset(5000, simulated_world.Renderer(is_forgetful=False))
        super().__init__(config, dataset, ModelConfig("tiny"))

    def _build_workers(self, *_: object) -> tuple[EnginePool, Scorer, Environments]:
        factories = [lambda engine=engine: engine for engine in self._simulated]
        pool = EnginePool(factories, publisher=simulated_world.Publisher())
        return pool, Scorer(self._chance), Environments(self.config)

    def _build_loop(self) -> Clock:
        self.clock = Clock()
        return self.clock


class UncheckedConfig(RolloutConfig):
    def check(self, dataset: object) -> None:
        """Its dataset and its workers are not real."""


def simulate(staleness: int, in_flight: bool, seed: int, args: argparse.Namespace) -> dict[str, float]:
    recipe, chance = olmo3_7b_math(), random.Random(seed)
    loader, learners = recipe.data_loader, sum(recipe.launch.learners)
    config = UncheckedConfig(
        prompts_per_step=loader.prompts_per_step,
        samples_per_prompt=loader.samples_per_prompt,
        max_tokens=loader.max_tokens // CHUNK,
        max_staleness=staleness,
        active_sampling=True,
    )
    engines = [Engine(chance, args.median_tokens) for _ in range(loader.engine.count)]
    marks = []
    with SimulatedService(config, engines, chance) as service:
        clock, tokens, training_seconds = service.clock, 0, 0.0
        service.publish("weights")
        for _ in range(WARM_UP_STEPS + args.steps):
            episodes = [episode for group in service.next_batch().trained for episode in group.episodes]
            step_tokens = CHUNK * sum(len(episode.completion.tokens) for episode in episodes)
            step_seconds = 6 * PARAMETERS * step_tokens / (learners * LEARNER_FLOPS)
            clock.sleep(step_seconds)
            while not in_flight and any(engine.groups for engine in engines):
                clock.sleep(1.0)
            for engine in engines:
                engine.stands_still = True
            clock.sleep(UPDATE_SECONDS)
            for engine in engines:
                engine.stands_still = False
            service.publish("weights")
            tokens, training_seconds = tokens + step_tokens, training_seconds + step_seconds
            marks.append((clock.now, tokens, training_seconds, sum(engine.busy_seconds for engine in engines)))
        for engine in engines:
            engine.groups = []
        clock.sleep(60)
    seconds, tokens, training, sampling = (
        end - start for start, end in zip(marks[WARM_UP_STEPS - 1], marks[-1], strict=True)
    )
    return {
        "tokens_per_second": tokens / seconds,
        "learner_busy": training / seconds,
        "engines_busy": sampling / seconds / len(engines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--median-tokens", type=int, default=3000, help="of a reply")
    args = parser.parse_args()
    own = olmo3_7b_math().data_loader.max_staleness
    cases = {
        "synchronous": (0, True),
        "staleness 1": (1, True),
        "recipe": (own, True),
        "recipe, updates wait for requests": (own, False),
    }
    runs = {name: [simulate(*case, seed, args) for seed in range(args.repeats)] for name, case in cases.items()}
    results = {}
    for name, own_runs in runs.items():
        results[name] = {figure: median(run[figure] for run in own_runs) for figure in own_runs[0]}
        pairs = zip(own_runs, runs["synchronous"], strict=True)
        results[name]["speedups"] = [run["tokens_per_second"] / plain["tokens_per_second"] for run, plain in pairs]
    print(json.dumps(results))


if __name__ == "__main__":
    main()

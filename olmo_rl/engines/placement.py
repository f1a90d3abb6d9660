"""The one plan of GPUs. `olmo-rl launch` sizes a job by it, and a run places its engines by it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Ray's processes use the plan, and start faster without torch.
    from olmo_rl.engines.settings import EngineSettings


@dataclass(frozen=True)
class Place:
    """One engine's GPUs, which are all on one node, by their positions among that node's visible ones."""

    node: int
    gpus: range


@dataclass(frozen=True)
class GpuPlan:
    places: tuple[Place, ...] = ()
    """Of the engines that have GPUs to themselves."""
    shares: bool = False
    """The one engine runs on the first learner's GPU."""

    @property
    def engine_gpus(self) -> int:
        return sum(len(place.gpus) for place in self.places)


def plan_gpus(engine: "EngineSettings | None", gpus: Sequence[int], learners: Sequence[int]) -> GpuPlan | None:
    """Places the engines, given how many GPUs each node has, and how many learners each of the first nodes.

    Learners have each node's first GPUs. None means that they and the engines do not fit.

        plan_gpus(EngineConfig(kind="vllm", count=2), gpus=[4], learners=[2]).places  # GPUs 2 and 3 of node 0
    """
    taken = [*learners, *[0] * (len(gpus) - len(learners))]
    if len(learners) > len(gpus) or any(used > have for used, have in zip(taken, gpus, strict=True)):
        return None
    if engine is None:
        return GpuPlan()
    if _shares(engine, spare_gpus=sum(gpus) - sum(taken)):
        return GpuPlan(shares=True)
    places = free_places(gpus, taken, engine.tensor_parallel)
    return GpuPlan(tuple(places[: engine.count])) if len(places) >= engine.count else None


def free_places(gpus: Sequence[int], taken: Sequence[int], gpus_each: int) -> list[Place]:
    """Everywhere that an engine could go, when the first `taken` of each node's `gpus` are in use."""
    places = []
    for node, (have, used) in enumerate(zip(gpus, taken, strict=True)):
        for first in range(used, have - gpus_each + 1, gpus_each):
            places.append(Place(node, range(first, first + gpus_each)))
    return places


def gpu_names(count: int, environment: Mapping[str, str] = os.environ) -> list[str]:
    """The `count` GPUs of a process, as CUDA_VISIBLE_DEVICES names them."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if not listed:
        return [str(index) for index in range(count)]
    return [name.strip() for name in listed.split(",")][:count]


def _shares(engine: "EngineSettings", spare_gpus: int) -> bool:
    if engine.in_process:
        return True
    if engine.uses_ray or engine.count * engine.tensor_parallel > 1:
        return False
    return spare_gpus == 0 if engine.take_turns is None else engine.take_turns

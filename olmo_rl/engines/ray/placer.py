"""The process that is Ray's driver. It holds a placement group for each engine, and starts processes in them."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from olmo_rl.engines.placement import free_places
from olmo_rl.engines.ray.node import ENGINE_NODE, start_node
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import Exit
from olmo_rl.processes.peer import launch_here
from olmo_rl.processes.serving import serve

WAIT_SECONDS = 60.0


class Launcher:
    """An actor that holds one engine's GPUs. Its child inherits them through CUDA_VISIBLE_DEVICES."""

    def __init__(self) -> None:
        self._stop = asyncio.Event()
        self._process: asyncio.Task[Exit] | None = None

    async def location(self) -> tuple[str, list[str]]:
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]

    async def run(self, module: str, variables: Mapping[str, str]) -> Exit:
        home = {"HOME": os.environ["OLMO_RL_HOME"]} if "OLMO_RL_HOME" in os.environ else {}
        self._process = asyncio.create_task(launch_here(module, {**home, **variables}, self._stop))
        return await self._process

    async def stop(self) -> Exit | None:
        self._stop.set()
        return await self._process if self._process else None


class Placer:
    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}

    async def start(
        self, address: str | None, local_gpus: int, learner_gpus: set[str], count: int, gpus_each: int
    ) -> None:
        if address is None:
            address = start_node("127.0.0.1", 0, head=True, gpus=local_gpus).address
        try:
            ray.init(address, logging_level="ERROR")
        except Exception as error:
            raise UsageError(
                f"Ray at {address} did not accept us: {error}\nThis machine must be a node of that cluster, "
                "and RAY_AUTH_TOKEN must be the cluster's token."
            ) from None
        self._gpus_each, self._learner_gpus = gpus_each, learner_gpus
        # Engines reserve no CPUs, which they share with the learners. Ray refuses an empty bundle.
        bundle = {ENGINE_NODE if ENGINE_NODE in ray.cluster_resources() else "memory": 1}
        if gpus_each:
            bundle = {"GPU": gpus_each}
            check_room([node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]], count, gpus_each)
            if (free := ray.available_resources().get("GPU", 0)) < count * gpus_each:
                raise UsageError(
                    f"The engines need {count * gpus_each} GPUs, but other jobs leave only {free:g} of Ray's free."
                )
        self._groups = [ray.util.placement_group([bundle]) for _ in range(count)]
        if not all(group.wait(WAIT_SECONDS) for group in self._groups):
            raise UsageError(
                f"Other jobs leave Ray no room for {count} engines, each with {gpus_each} GPUs on one node."
            )

    async def run(self, index: int, module: str, variables: Mapping[str, str]) -> Exit:
        group = self._groups[index]
        if not await asyncio.to_thread(group.wait, WAIT_SECONDS):
            raise RunError("its node has left the Ray cluster, and no other has room.")
        actor = self._actors[index] = (
            ray.remote(Launcher)
            .options(num_cpus=0, num_gpus=self._gpus_each, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
            .remote()
        )
        try:
            node, gpus = await actor.location.remote()
            if node == ray.get_runtime_context().get_node_id() and (both := self._learner_gpus.intersection(gpus)):
                raise UsageError(
                    f"Ray gave it GPU {min(both)}, which a learner has. Start Ray on this machine with "
                    "CUDA_VISIBLE_DEVICES set to the other GPUs."
                )
            return await actor.run.remote(module, variables)
        except ray.exceptions.RayError as error:
            raise RunError(str(error)) from None

    async def stop(self, index: int) -> Exit | None:
        ended = None
        if actor := self._actors.pop(index, None):
            # If the actor is frozen, killing it ends its child too, only not before we return.
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                ended = await asyncio.wait_for(actor.stop.remote(), 5)
            ray.kill(actor)
        return ended


def check_room(gpus_by_node: list[float], count: int, gpus_each: int) -> None:
    """An engine's GPUs must all be on one node."""
    room = len(free_places([int(gpus) for gpus in gpus_by_node], [0] * len(gpus_by_node), gpus_each))
    if room < count:
        have = ", ".join(f"{gpus:g}" for gpus in sorted(gpus_by_node, reverse=True))
        raise UsageError(
            f"Ray has room for {room} of the {count} engines: each needs {gpus_each} GPUs on one node, and its nodes "
            f"have {have}. Add GPUs, or lower engine.count or engine.tensor_parallel."
        )


if __name__ == "__main__":
    asyncio.run(serve(Placer()))

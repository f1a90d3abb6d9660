"""How many nodes and GPUs a run takes, and which GPUs are the engines'."""

import math
from dataclasses import dataclass

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.placement import plan_gpus
from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.run.config import BaseRunConfig, RunConfig

NODE_GPUS = 8


@dataclass(frozen=True)
class Layout:
    nodes: int
    gpus: int
    """On each node."""
    learners: list[int]
    """On each of the first nodes."""
    engine_gpus: int
    """In all. 0 if there is no engine, or it shares the first learner's GPU."""
    ray: bool
    """Whether the job starts Ray across its nodes. On one node, the run places its engines itself."""
    judge_gpus: int = 0
    """The last ones of the last node."""

    @property
    def idle_gpus(self) -> int:
        return max(0, self.nodes * self.gpus - sum(self.learners) - self.engine_gpus - self.judge_gpus)

    def __str__(self) -> str:
        users = [f"{sum(self.learners)} learner(s)"]
        if self.engine_gpus:
            users.append(f"{self.engine_gpus} GPU(s) of engines")
        if self.judge_gpus:
            users.append(f"{self.judge_gpus} of the judge")
        return f"{self.nodes} node(s) of {self.gpus} GPU(s), for {' and '.join(users)}"


def engine_of(config: BaseRunConfig) -> EngineConfig | None:
    return config.data_loader.engine if isinstance(config, RunConfig) else None


def plan_layout(config: BaseRunConfig) -> Layout:
    """The fewest nodes, and then the fewest GPUs a node, that `config.launch` allows."""
    launch, engine, learners = config.launch, engine_of(config), config.launch.learners
    shard_count(config.train_module, learners)
    if engine and engine.ray_address:
        raise UsageError("A Beaker job starts its own Ray: remove data_loader.engine.ray_address.")
    if launch.nodes is not None and launch.nodes < len(learners):
        raise UsageError(f"launch.learners names {len(learners)} nodes, but launch.nodes is {launch.nodes}.")
    engines = engine.count if engine and not engine.in_process else 0
    judge_gpus = launch.judge.gpus if launch.judge else 0
    if launch.gpus == 0:
        nodes = launch.nodes or len(learners)
        return Layout(nodes, 0, learners, 0, ray=nodes > 1 and engines > 0 and _needs_own_place(engine))

    most_nodes = len(learners) + engines + (judge_gpus > 0)
    for nodes in [launch.nodes] if launch.nodes else range(len(learners), most_nodes + 1):
        for gpus in [launch.gpus] if launch.gpus else range(1, NODE_GPUS + 1):
            plan = plan_gpus(engine, [gpus] * (nodes - 1) + [gpus - judge_gpus], learners)
            if plan is None:
                continue
            # When the job's size is ours to choose, an engine gets a GPU of its own unless it was told to take turns.
            if plan.shares and engines and launch.gpus is None and _needs_own_place(engine):
                continue
            return Layout(nodes, gpus, learners, plan.engine_gpus, nodes > 1 and bool(plan.places), judge_gpus)
    wanted = f"The learners ({learners} by node)"
    if engine and engines:
        wanted += f" and {engines} engines of {engine.tensor_parallel} GPUs each"
    if judge_gpus:
        wanted += f" and a judge of {judge_gpus} GPUs"
    raise UsageError(
        f"{wanted} do not fit on {launch.nodes or 'any number of'} node(s) of {launch.gpus or NODE_GPUS} GPUs. Change "
        "launch.nodes, launch.gpus or launch.learners, or data_loader.engine.count or tensor_parallel."
    )


def plan_evaluation(config: BaseRunConfig) -> Layout:
    """One node, with as many GPUs as the run's engines have, as far as a node has them."""
    if not isinstance(config, RunConfig) or not config.eval.sets:
        raise UsageError("There is nothing to evaluate on. Name a benchmark, as in --eval aime2025, or set eval.sets.")
    engine, gpus = config.data_loader.engine, config.launch.gpus
    if gpus is None:
        gpus = min(engine.count, NODE_GPUS // engine.tensor_parallel) * engine.tensor_parallel
    return Layout(1, gpus, [1], engine_gpus=gpus, ray=False)


def _needs_own_place(engine: EngineConfig | None) -> bool:
    return engine is not None and not (engine.take_turns and engine.count * engine.tensor_parallel == 1)


def shard_count(learner: LearnerConfig, learners: list[int]) -> int:
    """Over how many learners one copy of the model is divided. Refuses what the job would, after its wait in line."""
    world, dp = sum(learners), learner.dp_config
    data_parallel = learner.data_parallel_size(world)
    if dp is not None and dp.name == "ddp":
        return 1
    if dp is None or dp.name != "hsdp" or world == 1:
        return world
    if dp.num_replicas:
        replicas = dp.num_replicas
    elif dp.shard_degree:
        replicas = math.ceil(data_parallel / dp.shard_degree)
    else:
        replicas = len(learners)
    if replicas < 1 or replicas * (dp.shard_degree or data_parallel // replicas) != data_parallel:
        raise UsageError(
            f"train_module.dp_config's num_replicas ({dp.num_replicas}) and shard_degree ({dp.shard_degree}) do not "
            f"fit the {data_parallel} data-parallel learners of launch.learners."
        )
    return world // replicas

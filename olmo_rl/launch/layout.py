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

    @property
    def idle_gpus(self) -> int:
        return max(0, self.nodes * self.gpus - sum(self.learners) - self.engine_gpus)


def engine_of(config: BaseRunConfig) -> EngineConfig | None:
    return config.data_loader.engine if isinstance(config, RunConfig) else None


def learner_of(config: BaseRunConfig) -> LearnerConfig:
    return vars(config)["train_module"]


def plan_layout(config: BaseRunConfig) -> Layout:
    """The fewest nodes, and then the fewest GPUs a node, that `config.launch` allows."""
    launch, engine, learners = config.launch, engine_of(config), config.launch.learners
    shard_count(learner_of(config), learners)
    if engine and engine.ray_address:
        raise UsageError("A Beaker job starts its own Ray: remove data_loader.engine.ray_address.")
    if launch.nodes is not None and launch.nodes < len(learners):
        raise UsageError(f"launch.learners names {len(learners)} nodes, but launch.nodes is {launch.nodes}.")
    count, each = (engine.count, engine.tensor_parallel) if engine and not engine.in_process else (0, 1)
    # When the job's size is ours to choose, an engine gets a GPU of its own unless it was told to take turns.
    wants_own_gpu = engine is not None and count > 0 and engine.take_turns is None and launch.gpus is None

    for nodes in [launch.nodes] if launch.nodes else range(len(learners), len(learners) + count + 1):
        if launch.gpus == 0:
            on_its_own = engine is not None and count > 0 and not (engine.take_turns and count * each == 1)
            return Layout(nodes, 0, learners, 0, ray=nodes > 1 and on_its_own)
        for gpus in range(1, NODE_GPUS + 1) if launch.gpus is None else [launch.gpus]:
            plan = plan_gpus(engine, [gpus] * nodes, learners)
            if plan is not None and not (plan.shares and wants_own_gpu):
                return Layout(nodes, gpus, learners, plan.engine_gpus, ray=nodes > 1 and bool(plan.places))
    raise UsageError(
        f"The learners ({learners} by node) and {count} engines of {each} GPUs each do not fit on "
        f"{launch.nodes or 'any number of'} node(s) of {launch.gpus or NODE_GPUS} GPUs. Change launch.nodes, "
        "launch.gpus or launch.learners, or data_loader.engine.count or tensor_parallel."
    )


def shard_count(learner: LearnerConfig, learners: list[int]) -> int:
    """Over how many learners one copy of the model is divided. Refuses what the job would, after its wait in line."""
    world, tp, dp = sum(learners), learner.tp_degree, learner.dp_config
    if world % tp:
        raise UsageError(f"train_module.tp_config.degree is {tp}, which does not divide the {world} learner(s).")
    if dp is None or dp.name != "hsdp" or world == 1:
        return 1 if dp is not None and dp.name == "ddp" else world
    replicas = dp.num_replicas or (math.ceil(world / tp / dp.shard_degree) if dp.shard_degree else len(learners))
    if replicas < 1 or replicas * (dp.shard_degree or world // tp // replicas) * tp != world:
        raise UsageError(
            f"train_module.dp_config's num_replicas ({dp.num_replicas}) and shard_degree ({dp.shard_degree}) do not "
            f"fit the {world // tp} data-parallel learners of launch.learners."
        )
    return world // replicas

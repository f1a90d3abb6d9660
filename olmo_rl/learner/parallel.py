"""How the ranks divide a model and a batch."""

import logging
import os
from typing import TypeVar

import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import DataParallelType, get_dp_model_mesh, get_dp_process_group, get_tp_mesh
from olmo_core.distributed.utils import get_rank, get_world_size, is_distributed
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.train.train_module import TransformerDataParallelConfig
from olmo_core.utils import get_default_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule

from olmo_rl.distributed import messages
from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.nn.transformer import PackedTransformer

log = logging.getLogger(__name__)
T = TypeVar("T")


class Ranks:
    """This process's place among the learners. A policy and its reference share one."""

    def __init__(self, config: LearnerConfig):
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not is_distributed():
            raise UsageError("Under torchrun, call olmo_core.train.prepare_training_environment before you build.")
        self.config = config
        self.dp = config.dp_config or TransformerDataParallelConfig(DataParallelType.fsdp)
        self.device = torch.device("cpu")
        if get_default_device().type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        world = get_world_size()
        if world % config.tp_degree:
            raise UsageError(f"tp_config.degree is {config.tp_degree}, which does not divide the {world} learner(s).")
        self.dp_size = world // config.tp_degree
        self.sharded = world > 1 and self.dp.name != DataParallelType.ddp
        self.dp_group: dist.ProcessGroup | None = None
        self.dp_rank = 0
        if world > 1:
            # OLMo-core's `build_world_mesh` works once a process, and a script may build several learners.
            sizes = self._mesh_sizes()
            self.mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            self.dp_group = get_dp_process_group(self.mesh)
            self.dp_rank = get_rank(self.dp_group)

    def _mesh_sizes(self) -> dict[str, int]:
        sizes = {"dp": self.dp_size}
        if self.dp.name == DataParallelType.hsdp:
            try:
                replicas, shards = self.dp.get_replicate_and_shard_degree(self.dp_size)
            except (OLMoConfigurationError, ZeroDivisionError):
                replicas = shards = 0
            if replicas < 1 or replicas * shards != self.dp_size:
                raise UsageError(
                    f"dp_config.num_replicas ({self.dp.num_replicas}) times dp_config.shard_degree "
                    f"({self.dp.shard_degree}) must be the number of data-parallel learners, {self.dp_size}."
                )
            sizes = {"dp_replicate": replicas, "dp_shard": shards}
        return sizes | ({"tp": self.config.tp_degree} if self.config.tp_degree > 1 else {})

    def parallelize(self, model: PackedTransformer) -> None:
        """Applies OLMo-core's wrappers in its order. Its `parallelize_model` would also draw random weights."""
        config = self.config
        if config.tp_config is not None and config.tp_degree > 1:
            model.apply_tp(get_tp_mesh(self.mesh))
            config.tp_config.maybe_enable_async_tp(get_tp_mesh(self.mesh))
        if config.ac_config is not None:
            model.apply_activation_checkpointing(**config.ac_config.as_dict(recurse=False))
        if config.compile_model and self.device.type == "cuda":
            # Windows, filler passes and no-grad passes each add variants. Past the limit, blocks would run eagerly
            # and ignore the activation budget.
            torch.compiler.config.recompile_limit = max(64, torch.compiler.config.recompile_limit)
            model.apply_compile()
        elif config.compile_model:
            log.warning("compile_model has no effect without a GPU")
        if self.sharded:
            model.apply_fsdp(
                get_dp_model_mesh(self.mesh),
                param_dtype=config.dtype(),
                reduce_dtype=self.dp.reduce_dtype.as_pt(),
                prefetch_factor=self.dp.prefetch_factor,
                wrapping_strategy=self.dp.wrapping_strategy,
            )
            # Losses are sums, so gradients add up over ranks.
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.set_gradient_divide_factor(1.0)
                    module.set_force_sum_reduction_for_comms(True)

    def sum_replicated(self, gradients: list[torch.Tensor]) -> None:
        """DDP's exchange, once a step.

        torch's DDP wrapper regroups its buckets after one step, so a resumed run would round in another order.
        """
        if self.dp_size > 1 and not self.sharded:
            for work in [dist.all_reduce(gradient, group=self.dp_group, async_op=True) for gradient in gradients]:
                work.wait()

    def gather(self, value: T, *, everyone: bool = False) -> list[T]:
        """The plain value of each data-parallel rank, or with `everyone` of their tensor-parallel copies too."""
        if self.dp_group is None:
            return [value]
        return messages.all_gather(value, None if everyone else self.dp_group, self.device)

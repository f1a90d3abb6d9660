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
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule

from olmo_rl.distributed import messages
from olmo_rl.errors import UsageError
from olmo_rl.learner._upstream import group_timeout
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.nn.transformer import PackedTransformer

log = logging.getLogger(__name__)
T = TypeVar("T")


class Ranks:
    """This process's place among the learners. A policy and its reference share one."""

    def __init__(self, config: LearnerSettings, *, rehearsal: bool = False):
        """A `rehearsal` makes a GPU's choices on a CPU, for fake tensors."""
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not is_distributed():
            raise UsageError("Under torchrun, call olmo_core.train.prepare_training_environment before you build.")
        self.config, self.rehearsal = config, rehearsal
        self.dp = config.dp_config or TransformerDataParallelConfig(DataParallelType.fsdp)
        self.device = torch.device("cpu")
        if not rehearsal and get_default_device().type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.on_gpu = rehearsal or self.device.type == "cuda"
        self.dtype = config.dtype(on_gpu=rehearsal)
        world = get_world_size()
        self.per_pack = config.tp_degree * config.cp_degree
        """How many ranks run each pack together."""
        self.dp_size = config.data_parallel_size(world)
        self.sharded = world > 1 and self.dp.name != DataParallelType.ddp
        self.replicas = 1
        """Under HSDP, how many sharded copies of the model there are."""
        self.dp_group: dist.ProcessGroup | None = None
        self.dp_rank = 0
        self.flops = 0
        """This rank's arithmetic since MFU was last reported, in all its models."""
        if world > 1:
            self._build_meshes()

    def _build_meshes(self) -> None:
        """Weights are sharded over data and context together. Data is divided over the first alone."""
        config = self.config
        # OLMo-core's `build_world_mesh` works once a process, and a script may build several learners.
        self.mesh = self._mesh(self._mesh_sizes())
        self.replicas = self.mesh.size(0) if self.dp.name == DataParallelType.hsdp else 1
        if config.cp_degree > 1:
            self._data_mesh = self._mesh({"dp": self.dp_size, "cp": config.cp_degree, "tp": config.tp_degree})
            self.dp_group = self._data_mesh.get_group("dp")
        else:
            self.dp_group = get_dp_process_group(self.mesh)
            self._wait_as_long_as_the_world(self.dp_group)
        self.dp_rank = get_rank(self.dp_group)

    def _mesh(self, sizes: dict[str, int]) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            self._wait_as_long_as_the_world(group)
        return mesh

    def _wait_as_long_as_the_world(self, group: dist.ProcessGroup) -> None:
        """A mesh's groups get torch's default timeout, which would end a slow phase before the watchdog allows."""
        if not self.rehearsal:
            assert dist.group.WORLD is not None
            group.set_timeout(group_timeout(dist.group.WORLD, self.device))

    def _mesh_sizes(self) -> dict[str, int]:
        sizes = {"dp": self.dp_size * self.config.cp_degree}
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
            sizes = {"dp_replicate": replicas, "dp_shard": shards * self.config.cp_degree}
        return sizes | ({"tp": self.config.tp_degree} if self.config.tp_degree > 1 else {})

    def parallelize(self, model: PackedTransformer) -> None:
        """Applies OLMo-core's wrappers in its order. Its `parallelize_model` would also draw random weights."""
        config = self.config
        if config.tp_config is not None and config.tp_degree > 1:
            model.apply_tp(get_tp_mesh(self.mesh))
            config.tp_config.maybe_enable_async_tp(get_tp_mesh(self.mesh))
        if config.cp_degree > 1:
            model.divide_packs(self._data_mesh["cp"])
        if config.ac_config is not None:
            model.apply_activation_checkpointing(**config.ac_config.as_dict(recurse=False))
        if config.compile_model and self.on_gpu:
            # A rehearsal stops after the compiler has chosen what to keep, before it would generate kernels.
            model.compile_blocks("aot_eager_decomp_partition" if self.rehearsal else "inductor")
        elif config.compile_model:
            log.warning("compile_model has no effect without a GPU")
        if self.sharded:
            model.apply_fsdp(
                get_dp_model_mesh(self.mesh),
                param_dtype=self.dtype,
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
        if self.dp_group is not None and not self.sharded:
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()

    def gather(self, value: T, *, everyone: bool = False) -> list[T]:
        """The plain value of each data-parallel rank, or with `everyone` of all that share their packs too."""
        if self.dp_group is None:
            return [value]
        return messages.all_gather(value, None if everyone else self.dp_group, self.device)

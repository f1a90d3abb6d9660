"""Which engines sample, how many, and where they run."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from olmo_core.config import Config

from olmo_rl.engines.ray_address import parse_address
from olmo_rl.errors import UsageError, suggest
from olmo_rl.field_types import check_at_most

# The run's guarantees rest on these, or other settings here choose them.
_RESERVED_VLLM_ARGS = {
    *("model", "load_format", "dtype", "max_model_len", "max_num_seqs", "gpu_memory_utilization", "logprobs_mode"),
    *("weight_transfer_config", "worker_extension_cls", "distributed_executor_backend"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
}


@dataclass
class EngineSettings(Config):
    """The values of an `EngineConfig`."""

    kind: Literal["torch", "vllm"] = "torch"
    """The embedded engine, which runs anywhere, or vLLM."""
    count: int = 1
    """How many engines."""
    tensor_parallel: int = 1
    """GPUs for each vLLM engine."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of the engines' weights and arithmetic; `auto` chooses from the hardware."""
    max_sequences: int = 256
    """The most sequences that one engine decodes at once."""
    threads: int | None = None
    """CPU threads for each engine. By default, all for one that takes turns, and an even share otherwise."""
    take_turns: bool | None = None
    """Pause the engines while the learner trains. On a GPU, one engine then shares the first learner's GPU.

    By default, an engine takes turns if it runs in the learner's process, or if no GPU is left for it.
    """
    ray: bool = False
    """Place the engines with Ray: on the cluster at `ray_address` or `RAY_ADDRESS`, or else on a local one."""
    ray_address: str | None = None
    """`host:port` of an existing Ray cluster. Setting it implies `ray`."""
    gpu_memory: float | None = None
    """The share of each GPU's memory that vLLM may take: by default 0.9, or 0.4 beside a learner."""
    relay: bool | None = None
    """Send only what changed, and only once: the engines pass it on. The first learner keeps a copy of the model.

    By default, with several torch engines. Not with tensor parallelism or quantization.
    """
    verify_weights: bool = False
    """After each update, compare checksums of what a separate engine received with those of what was sent.

    What is relayed is always checked.
    """
    stall_seconds: float = 180.0
    """An engine is restarted when it does not answer, or has work and draws no token, for this long."""
    max_restarts: int = 8
    """The run stops at the next failure after this many restarts, counted over all engines."""
    vllm_args: dict[str, Any] = field(default_factory=dict)
    """More of vLLM's engine arguments, by their Python names."""

    def validate(self) -> None:
        for name, choices in [("kind", ("torch", "vllm")), ("precision", ("auto", "float32", "bfloat16"))]:
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"engine.{name} cannot be '{value}'. {suggest(str(value), choices)}")
        for name in ("count", "tensor_parallel", "max_sequences", "threads", "stall_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                raise UsageError(f"engine.{name} must be above 0, not {value}.")
        check_at_most(self, "engine.", count=4096, max_sequences=2**16, threads=4096)
        if self.max_restarts < 0:
            raise UsageError(f"engine.max_restarts must be 0 or more, not {self.max_restarts}.")
        if self.gpu_memory is not None and not 0 < self.gpu_memory <= 1:
            raise UsageError(f"engine.gpu_memory is a share, above 0 and at most 1, not {self.gpu_memory}.")
        if self.kind == "torch" and self.tensor_parallel > 1:
            raise UsageError("The torch engine has no tensor parallelism. Set engine.kind=vllm or tensor_parallel=1.")
        if reserved := sorted(self.vllm_args.keys() & _RESERVED_VLLM_ARGS):
            raise UsageError(f"Remove '{reserved[0]}' from engine.vllm_args: the other engine settings decide it.")
        if self.relay and not self.can_relay:
            raise UsageError(
                "engine.relay needs engines in processes of their own, with no tensor parallelism or quantization."
            )
        if self.ray_address is not None:
            parse_address(self.ray_address)

    def memory_share(self, shares_gpu: bool) -> float:
        """`gpu_memory`, or its default."""
        return self.gpu_memory or (0.4 if shares_gpu else 0.9)

    @property
    def uses_ray(self) -> bool:
        return self.ray or self.ray_address is not None

    @property
    def cluster_address(self) -> str | None:
        """Of a Ray cluster that exists already."""
        return (self.ray_address or os.environ.get("RAY_ADDRESS") or None) if self.uses_ray else None

    @property
    def can_relay(self) -> bool:
        """Changes are proved by reading each tensor back, so an engine must hold it whole and as it was sent."""
        return not self.in_process and self.tensor_parallel == 1 and not self.vllm_args.get("quantization")

    @property
    def in_process(self) -> bool:
        return self.kind == "torch" and self.count == 1 and not self.uses_ray

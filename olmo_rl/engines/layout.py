"""Turns an `EngineConfig` into a pool: which processes, on which GPUs, fed by which transport."""

import asyncio
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.placement import gpu_names, plan_gpus
from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Engine
from olmo_rl.engines.ray.site import RaySite
from olmo_rl.engines.remote.proxy import RemoteEngine
from olmo_rl.engines.remote.spec import EngineSpec
from olmo_rl.errors import UsageError
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.processes.child import Exit
from olmo_rl.processes.peer import Launch, launch_here

if TYPE_CHECKING:
    from olmo_rl.engines.config import EngineConfig

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")


def build_pool(config: "EngineConfig", hf_config: Any, tokenizer_folder: Path, max_length: int) -> EnginePool:
    dtype = compute_dtype(config.precision)
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
    pool = functools.partial(EnginePool, stall_seconds=config.stall_seconds, max_restarts=config.max_restarts)
    if config.in_process:
        embedded = functools.partial(
            TorchEngine,
            hf_config,
            tokenizer_folder,
            dtype=dtype,
            device="cpu" if gpu is None else f"cuda:{gpu}",
            max_sequences=config.max_sequences,
            threads=config.threads or torch.get_num_threads(),
            max_length=max_length,
        )
        return pool([embedded], takes_turns=config.take_turns is not False, deterministic=True)

    if hf_config.num_attention_heads % config.tensor_parallel:
        raise UsageError(f"engine.tensor_parallel must divide the model's {hf_config.num_attention_heads} heads.")
    cluster = config.cluster_address
    shared, gpus = (False, []) if gpu is None or cluster else choose_gpus(config, visible_gpus(), gpu)
    takes_turns = shared or bool(config.take_turns)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spec = EngineSpec(
        kind=config.kind,
        hf_config=hf_config,
        tokenizer_files={
            file.name: file.read_bytes()
            for name in _TOKENIZER_FILES
            for file in tokenizer_folder.glob(name)
            if file.is_file()
        },
        dtype=dtype,
        max_length=max_length,
        max_sequences=config.max_sequences,
        threads=config.threads or max(1, cores // (config.count + (not takes_turns))),
        tensor_parallel=config.tensor_parallel,
        transport="gloo" if gpu is None or config.kind == "torch" else "ipc" if shared else "nccl",
        sleeps=shared,
        gpu_memory=config.gpu_memory or (0.4 if shared else 0.9),
        verify_weights=config.verify_weights,
        vllm_args=config.vllm_args,
    )
    each = 0 if gpu is None else config.tensor_parallel
    site = None
    if config.uses_ray:
        taken = visible_gpus()[: _local_learners()]
        site = RaySite(cluster, count=config.count, gpus_each=each, local_gpus=gpus, learner_gpus=taken)

    def factory(index: int) -> Callable[[], Engine]:
        variables = engine_variables(spec)
        if site is None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index * each : (index + 1) * each])
        place: Launch = launch_here if site is None else functools.partial(site.launch, index)

        async def launch(module: str, more: Mapping[str, str], stop: asyncio.Event) -> Exit:
            return await place(module, {**variables, **more}, stop)

        return lambda: RemoteEngine(f"Engine {index}", spec, launch, site.address if site else "127.0.0.1", gpu)

    return pool([factory(index) for index in range(config.count)], takes_turns=takes_turns, dtype=dtype, site=site)


def _local_learners() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    return gpu_names(torch.cuda.device_count())


def choose_gpus(config: "EngineConfig", visible: list[str], own: int) -> tuple[bool, list[str]]:
    """Whether the engine shares this learner's GPU, and the engines' GPUs. The learners have the first ones."""
    learners = _local_learners()
    # A lone learner may have chosen any GPU. The plan counts the learners' first.
    ordered = [visible[own], *visible[:own], *visible[own + 1 :]]
    plan = plan_gpus(config, [len(visible)], [min(learners, len(visible))])
    if plan is None:
        raise UsageError(
            f"The engines need {config.count * config.tensor_parallel} GPUs, but this machine has "
            f"{max(0, len(visible) - learners)} beside those of its {learners} learners. Lower engine.count, "
            "engine.tensor_parallel or the number of learners. One engine without Ray can also share a learner's GPU, "
            "with engine.take_turns=true."
        )
    if plan.shares:
        return True, [visible[own]]
    return False, [ordered[position] for place in plan.places for position in place.gpus]


def engine_variables(spec: EngineSpec) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": str(spec.threads)} if spec.transport == "gloo" else {}
    if spec.kind == "vllm":
        # An engine never spans machines, so its own processes can meet on loopback.
        variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or merely asking for a GPU would spoil vLLM's fork.
        variables["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL", "WARNING")
    if spec.transport == "ipc":
        # CUDA handles are pickled, on a private socket. Sleeping needs vLLM's own allocator, not the learner's.
        variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "PYTORCH_CUDA_ALLOC_CONF": "", "PYTORCH_ALLOC_CONF": ""}
    return variables

"""Turns an `EngineConfig` into a pool: which processes, on which GPUs, fed by which transport."""

import asyncio
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from olmo_rl.distributed.loopback import LOOPBACK_INTERFACE, keep_collectives_on_loopback
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.placement import gpu_names, plan_gpus
from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.ray.site import RaySite
from olmo_rl.engines.remote.proxy import RemoteEngine
from olmo_rl.engines.remote.relay import RelayPublisher
from olmo_rl.engines.settings import EngineSettings
from olmo_rl.engines.spec import EngineSpec
from olmo_rl.engines.updates.adapters import merging_is_exact
from olmo_rl.engines.updates.direct import DirectPublisher, Publisher
from olmo_rl.errors import UsageError
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.processes.child import Exit
from olmo_rl.processes.peer import launch_here

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")


class Site(Protocol):
    """Somewhere else to run engines, such as a `RaySite`. It is entered while the pool runs."""

    address: str
    """Where the engines reach this machine."""

    async def __aenter__(self) -> Any: ...
    async def __aexit__(self, *error: Any) -> None: ...
    async def launch(self, index: int, module: str, variables: Mapping[str, str], stop: asyncio.Event) -> Exit: ...


def embedded_pool(config: EngineSettings, hf_config: Any, tokenizer_folder: Path, max_length: int) -> EnginePool:
    """One torch engine in this process."""
    dtype = compute_dtype(config.precision)
    make_engine = functools.partial(
        TorchEngine,
        hf_config,
        tokenizer_folder,
        dtype=dtype,
        device=f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu",
        max_sequences=config.max_sequences,
        threads=config.threads or torch.get_num_threads(),
        max_length=max_length,
    )
    return EnginePool(
        [make_engine],
        takes_turns=config.take_turns is not False,
        deterministic=True,
        stall_seconds=config.stall_seconds,
        max_restarts=config.max_restarts,
        publisher=DirectPublisher(merges_adapters=merging_is_exact(dtype)),
    )


def remote_pool(
    config: EngineSettings,
    hf_config: Any,
    tokenizer_folder: Path,
    max_length: int,
    learners: int,
    site: Site | None = None,
) -> EnginePool:
    """Engines in processes of their own, beside this machine's `learners` or on a Ray cluster, or at another `site`."""
    if hf_config.num_attention_heads % config.tensor_parallel:
        raise UsageError(f"engine.tensor_parallel must divide the model's {hf_config.num_attention_heads} heads.")
    on_gpu = torch.cuda.is_available()
    own_gpu = torch.cuda.current_device() if on_gpu and learners else 0
    shares_gpu, engine_gpus = False, list[str]()
    if on_gpu and not config.cluster_address:
        shares_gpu, engine_gpus = choose_gpus(config, visible_gpus(), own_gpu, learners)
    takes_turns = shares_gpu or bool(config.take_turns)

    transport: Literal["gloo", "nccl", "ipc"] = "gloo"
    if on_gpu and config.kind == "vllm":
        if shares_gpu:
            transport = "ipc"
        elif learners:  # With none, we have no GPU of our own, and NCCL cannot send from an engine's.
            transport = "nccl"
    cpu_users = config.count if takes_turns else config.count + 1
    spec = EngineSpec(
        kind=config.kind,
        hf_config=hf_config,
        tokenizer_files=_read_tokenizer_files(tokenizer_folder),
        dtype=compute_dtype(config.precision),
        max_length=max_length,
        max_sequences=config.max_sequences,
        threads=config.threads or max(1, _cores() // cpu_users),
        tensor_parallel=config.tensor_parallel,
        on_gpu=on_gpu,
        transport=transport,
        sleeps=shares_gpu,
        gpu_memory=config.memory_share(shares_gpu),
        verify_weights=config.verify_weights,
        vllm_args=config.vllm_args,
    )
    if config.cluster_address is None and "WORLD_SIZE" not in os.environ:
        keep_collectives_on_loopback()  # With several ranks, whatever started them decides that.
    gpus_each = config.tensor_parallel if on_gpu else 0
    if site is None and config.uses_ray:
        site = RaySite(
            config.cluster_address,
            count=config.count,
            gpus_each=gpus_each,
            local_gpus=engine_gpus,
            learner_gpus=visible_gpus()[:learners],
        )
        if transport == "nccl" and site.address != "127.0.0.1" and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
            raise UsageError(
                f"NCCL is kept on loopback, so weights cannot reach the Ray cluster at {config.cluster_address}. "
                "Use torchrun itself, or set NCCL_SOCKET_IFNAME to the cluster's interface."
            )

    async def launch(index: int, module: str, more: Mapping[str, str], stop: asyncio.Event) -> Exit:
        variables = {**engine_variables(spec), **more}
        if site is not None:
            return await site.launch(index, module, variables, stop)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(engine_gpus[index * gpus_each : (index + 1) * gpus_each])
        return await launch_here(module, variables, stop)

    address = "127.0.0.1" if site is None else site.address

    def make_engine(index: int) -> RemoteEngine:
        return RemoteEngine(index, spec, functools.partial(launch, index), address, own_gpu)

    return EnginePool(
        [functools.partial(make_engine, index) for index in range(config.count)],
        takes_turns=takes_turns,
        stall_seconds=config.stall_seconds,
        max_restarts=config.max_restarts,
        publisher=_publisher(config, spec, address, learners),
        site=site,
    )


def _publisher(config: EngineSettings, spec: EngineSpec, address: str, learners: int) -> Publisher:
    relays = config.relay
    if relays and spec.transport == "ipc":
        raise UsageError("Remove engine.relay: an engine on the learner's GPU reads the weights where they are.")
    if relays is None:
        relays = config.kind == "torch" and config.count > 1 and learners > 0
    if relays:
        return RelayPublisher(spec, address)
    return DirectPublisher(spec.dtype, merges_adapters=spec.kind == "vllm" or merging_is_exact(spec.dtype))


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    return gpu_names(torch.cuda.device_count())


def choose_gpus(config: EngineSettings, visible: list[str], own: int, learners: int) -> tuple[bool, list[str]]:
    """Whether the engine shares this learner's GPU, and the engines' GPUs."""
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
    # The plan gives learners the first GPUs, but a lone learner may have chosen any.
    ordered = [visible[own], *visible[:own], *visible[own + 1 :]]
    return False, [ordered[position] for place in plan.places for position in place.gpus]


def engine_variables(spec: EngineSpec) -> dict[str, str]:
    variables = {}
    if not spec.on_gpu:
        variables["OMP_NUM_THREADS"] = str(spec.threads)
    if spec.kind == "vllm":
        # An engine never spans machines, so its own processes can meet on loopback.
        variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        variables["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or merely asking for a GPU would spoil vLLM's fork.
        variables["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL", "WARNING")
        # The learner's expandable segments suit neither vLLM's sleeping nor its own all-reduce.
        variables |= {"PYTORCH_CUDA_ALLOC_CONF": "", "PYTORCH_ALLOC_CONF": ""}
    if spec.transport == "ipc":
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # CUDA handles are pickled, on a private socket.
    return variables


def _read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for pattern in _TOKENIZER_FILES:
        for file in folder.glob(pattern):
            if file.is_file():
                files[file.name] = file.read_bytes()
    return files


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""All that an engine's process needs to know, and what it must be able to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from olmo_rl.engines.protocol import CacheUse, Request
from olmo_rl.engines.updates.parcels import Parcel
from olmo_rl.types import Completion


@dataclass(frozen=True)
class EngineSpec:
    kind: Literal["torch", "vllm"]
    hf_config: Any
    tokenizer_files: Mapping[str, bytes]
    """By name, since another machine may not have the folder."""
    dtype: torch.dtype
    max_length: int
    max_sequences: int
    threads: int
    tensor_parallel: int
    on_gpu: bool
    transport: Literal["gloo", "nccl", "ipc"]
    sleeps: bool
    """It frees its GPU memory while paused."""
    gpu_memory: float
    verify_weights: bool
    vllm_args: Mapping[str, Any]


class HostedEngine(Protocol):
    """An `Engine` whose `publish` is taken apart into the steps of a transfer."""

    async def start(self) -> None: ...
    async def generate(self, request: Request) -> tuple[Completion, ...]: ...
    async def partials(self) -> dict[str, tuple[Completion, ...]]: ...
    async def pause(self) -> None: ...
    async def resume(self) -> None: ...
    async def tokens_generated(self) -> int: ...
    async def cache_use(self) -> CacheUse: ...

    async def connect(self, init_info: dict[str, Any]) -> None: ...
    async def begin_update(self, version: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """From here until `finish_update`, it draws no token."""

    async def receive(self, update_info: dict[str, Any]) -> list[dict[str, int]]:
        """Takes one bucket. With `verify_weights`, returns the checksums of what each worker was given."""

    async def finish_update(self) -> None: ...

    async def begin_changes(self, version: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """As `begin_update`, for changes in place. A whole update may take over before they are finished."""

    async def apply_changes(self, parcel: Parcel) -> list[str]:
        """Returns the tensors that it does not then hold as the learner does."""

    async def finish_changes(self) -> None: ...

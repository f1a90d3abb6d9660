"""The embedded engine in a process of its own."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from olmo_rl.distributed.buckets import Bucket
from olmo_rl.distributed.transport import GlooReceiver, checksums
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.spec import EngineSpec
from olmo_rl.engines.updates.changes import apply_changes
from olmo_rl.engines.updates.parcels import Parcel, unpack
from olmo_rl.processes.serving import own_address


class HostedTorchEngine(TorchEngine):
    def __init__(self, spec: EngineSpec, folder: Path) -> None:
        torch.set_num_threads(spec.threads)
        super().__init__(
            spec.hf_config,
            folder,
            dtype=spec.dtype,
            device="cuda" if torch.cuda.is_available() else "cpu",
            max_sequences=spec.max_sequences,
            max_length=spec.max_length,
        )
        self._verify = spec.verify_weights

    async def connect(self, init_info: dict[str, Any]) -> None:
        self._receiver = await asyncio.to_thread(GlooReceiver, **init_info, rank=1, address=own_address())

    async def begin_update(self, version: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._next_version = version
        await self._ask(lambda: self._scheduler.weights_changed(None))
        await self._ask(lambda: self._scheduler.model.expect(shapes))

    async def receive(self, update_info: dict[str, Any]) -> list[dict[str, int]]:
        bucket = await asyncio.to_thread(self._receiver.receive, **update_info)
        await self._ask(lambda: self._load(bucket))
        return [await asyncio.to_thread(checksums, bucket)] if self._verify else []

    async def finish_update(self) -> None:
        await self._ask(lambda: self._scheduler.weights_changed(self._next_version))

    begin_changes, finish_changes = begin_update, finish_update

    async def apply_changes(self, parcel: Parcel) -> list[str]:
        return await self._ask(lambda: apply_changes(unpack(parcel), self._read, self._load, self._device))

    def _read(self, bucket: Bucket) -> None:
        for name, tensor in bucket:
            self._scheduler.model.read(name, into=tensor)

    def _load(self, bucket: Bucket) -> None:
        for name, tensor in bucket:
            self._scheduler.model.load(name, tensor)

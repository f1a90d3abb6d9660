"""An engine's process. It serves one proxy, and ends when that has gone."""

import asyncio
import gc
import hashlib
import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from olmo_rl.engines.embedded.hosted import HostedTorchEngine
from olmo_rl.engines.growing import GrowingCompletion
from olmo_rl.engines.protocol import Request
from olmo_rl.engines.spec import EngineSpec, HostedEngine
from olmo_rl.engines.updates.parcels import Entry, Parcel
from olmo_rl.engines.updates.station import Station
from olmo_rl.processes.serving import own_address, serve
from olmo_rl.store.cache import cached_folder
from olmo_rl.store.packed import packed
from olmo_rl.types import Completion


def _model_folder(spec: EngineSpec) -> Path:
    """The config and the tokenizer, at a path that depends on them alone: vLLM keys its compile cache by the path."""
    files = {**spec.tokenizer_files, "config.json": spec.hf_config.to_json_string().encode()}

    def fill(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)

    return cached_folder(f"engines/{hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]}", fill)


class Host:
    """Passes calls to its engine, tells the proxy of new tokens, and relays weights to the next engine."""

    def __init__(self) -> None:
        self._reported: dict[str, list[int]] = {}
        """For each request and sample, how many of its tokens the proxy has."""

    async def start(self, spec: EngineSpec) -> tuple[str, int]:
        folder = _model_folder(spec)
        self._engine: HostedEngine
        if spec.kind == "vllm":
            from olmo_rl.engines.vllm.engine import VllmEngine

            self._engine = VllmEngine(spec, folder)
        else:
            self._engine = HostedTorchEngine(spec, folder)
        await self._engine.start()
        return socket.gethostname(), os.getpid()

    async def generate(self, request: Request, key: str) -> tuple[Completion, ...]:
        self._reported[key] = [len(part.tokens) for part in request.partial] or [0] * len(request.seeds)
        try:
            completions = await self._engine.generate(replace(request, id=key))
            return completions if request.top_logprobs else tuple(map(packed, completions))
        finally:
            del self._reported[key]

    async def new_tokens(self) -> dict[str, list[GrowingCompletion]]:
        """For each request and sample, what it has drawn since the last call."""
        new_tokens: dict[str, list[GrowingCompletion]] = {}
        for key, parts in (await self._engine.partials()).items():
            reported = self._reported.get(key)
            if reported is None:  # It has returned meanwhile.
                continue
            new_tokens[key] = []
            for index, part in enumerate(parts):
                new_tokens[key].append(GrowingCompletion.copy_of(part, start=reported[index]))
                reported[index] = max(reported[index], len(part.tokens))
        return new_tokens

    async def open_relay(self, has_next: bool) -> dict[str, Any] | None:
        self._station = Station(own_address())
        return self._station.open_outlet() if has_next else None

    async def link_relay(self, upstream: dict[str, Any]) -> None:
        await self._station.link(upstream)

    async def relay_parcel(self, entries: list[Entry], size: int) -> None:
        """Takes a parcel and passes it on. It is kept for `apply_parcel`."""
        buffer = torch.empty(size, dtype=torch.uint8)
        await self._station.pass_on(buffer)
        self._parcel: Parcel | None = Parcel(entries, buffer)

    async def apply_parcel(self) -> str | None:
        """Returns what went wrong, if anything did. The engine then waits for a whole update."""
        parcel, self._parcel = self._parcel, None
        assert parcel is not None
        try:
            wrong = await self._engine.apply_changes(parcel)
        except Exception as error:  # If the engine is past saving, the whole update will show it.
            return f"cannot change its weights in place: {error}"
        return f"does not hold the learner's values of {wrong[0]}." if wrong else None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"], name)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports and token lists make millions of objects, and hardly any cycles.
    asyncio.run(serve(Host()))

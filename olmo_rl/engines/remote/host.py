"""An engine's process. It serves one proxy, and ends when that has gone."""

import asyncio
import functools
import gc
import hashlib
import math
import os
import socket
from array import array
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from olmo_rl.distributed.buckets import Feed
from olmo_rl.distributed.transport import GlooReceiver, checksums
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.protocol import Request
from olmo_rl.engines.remote.spec import EngineSpec, HostedEngine
from olmo_rl.processes.serving import own_address, serve
from olmo_rl.store.cache import cached_folder
from olmo_rl.store.packed import packed
from olmo_rl.types import Completion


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
        # The engine takes no command during `publish`, so that starts only when the first bucket is here.
        self._new_feed = functools.partial(Feed, shapes, functools.partial(self.publish, version), math.inf)
        self._feed: Feed | None = None

    async def receive(self, update_info: dict[str, Any]) -> list[dict[str, int]]:
        bucket = await asyncio.to_thread(self._receiver.receive, **update_info)
        self._feed = self._feed or self._new_feed()
        await asyncio.to_thread(self._feed.put, bucket)
        return [await asyncio.to_thread(checksums, bucket)] if self._verify else []

    async def finish_update(self) -> None:
        assert self._feed is not None
        await asyncio.to_thread(self._feed.put, None)
        await asyncio.to_thread(self._feed.join)
        if self._feed.error:
            raise self._feed.error


def _model_folder(spec: EngineSpec) -> Path:
    """The config and the tokenizer, at a path that depends on them alone: vLLM keys its compile cache by the path."""
    files = {**spec.tokenizer_files, "config.json": spec.hf_config.to_json_string().encode()}

    def fill(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)

    return cached_folder(f"engines/{hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]}", fill)


class Host:
    """Passes calls to its engine, and tells the proxy of new tokens."""

    def __init__(self) -> None:
        self._told: dict[str, list[int]] = {}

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
        self._told[key] = [len(part.tokens) for part in request.partial] or [0] * len(request.seeds)
        try:
            return tuple(map(packed, await self._engine.generate(replace(request, id=key))))
        finally:
            del self._told[key]

    async def news(self) -> dict[str, list[tuple[Any, ...]]]:
        """For each request and sample: the tokens, log-probs and versions since the last call, and its finish."""
        news = {}
        for key, parts in (await self._engine.partials()).items():
            if told := self._told.get(key):
                news[key] = [
                    (
                        array("q", part.tokens[n:]),
                        array("d", part.logprobs[n:]),
                        array("q", part.versions[n:]),
                        part.finish,
                    )
                    for part, n in zip(parts, told, strict=True)
                ]
                self._told[key] = [max(n, len(part.tokens)) for part, n in zip(parts, told, strict=True)]
        return news

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"], name)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports and token lists make millions of objects, and hardly any cycles.
    asyncio.run(serve(Host()))

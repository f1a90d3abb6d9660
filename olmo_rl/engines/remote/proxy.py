"""An `Engine` that stands for one in another process, on this machine or wherever Ray put it."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
from typing import Any

import torch

from olmo_rl.distributed.buckets import buckets
from olmo_rl.distributed.transport import GlooSender, Sender, checksums
from olmo_rl.engines.checks import check_request, check_weights
from olmo_rl.engines.growing import GrowingCompletion
from olmo_rl.engines.protocol import CacheUse, Request
from olmo_rl.engines.spec import EngineSpec
from olmo_rl.engines.vllm.senders import IpcSender, NcclSender
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.peer import Launch, Peer
from olmo_rl.processes.threads import on_daemon_thread
from olmo_rl.types import Completion, Weights

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1.0
"""How old our copy of the tokens may be, and so what an engine's death costs."""
START_SECONDS = 1800.0
"""Generous, since vLLM may compile the model."""


class RemoteEngine:
    """Once its process has gone, `partials` gives the last known tokens, and other calls raise RunError."""

    def __init__(self, index: int, spec: EngineSpec, launch: Launch, address: str, gpu: int | None = None) -> None:
        """The process reaches us at `address`. `gpu` is the learner's."""
        self._spec, self._launch, self._address, self._gpu = spec, launch, address, gpu
        self._index = index
        self.name = f"Engine {index}"
        self._peer = Peer(self.name)
        self._sender: Sender | None = None
        self._follower: asyncio.Task[None] | None = None
        # Ids may be used again at once; keys never are, so late tokens cannot reach the wrong request.
        self._numbers = itertools.count()
        self._keys: dict[str, str] = {}
        self._copies: dict[str, list[GrowingCompletion]] = {}
        """Of the completions under way, by key. They outlive the engine."""
        self._fetching = asyncio.Lock()
        self.machine = ""
        self.pid: int | None = None

    @property
    def failure(self) -> str | None:
        return self._peer.failure

    def fail(self, cause: str) -> None:
        """Kills the process."""
        self._peer.fail(cause)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Any method of its `Host`, for those that bring it weights."""
        return await self._peer.call(method, *arguments)

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        timer = self.loop.call_later(START_SECONDS, self._peer.fail, f"did not start in {START_SECONDS:g} s.")
        try:
            self._free_gpu()
            await self._peer.start("olmo_rl.engines.remote.host", self._launch, self._address)
            self.machine, self.pid = await self._peer.call("start", self._spec)
            self._sender = sender = self._make_sender()
            await asyncio.gather(self._peer.call("connect", sender.init_info), on_daemon_thread(sender.connect))
        except RunError as error:
            await self.close()
            # vLLM says only "see root cause above", and a cluster's log does not show what is above.
            raise RunError(f"{error}{self._peer.quoted_output}") from None
        except BaseException:
            await self.close()
            raise
        finally:
            timer.cancel()
        self._follower = asyncio.create_task(self._follow())
        log.info("%s is process %d on %s", self.name, self.pid, self.machine)

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        check_request(request, vocab_size=self._spec.hf_config.vocab_size, max_length=self._spec.max_length)
        if request.id in self._keys:
            raise UsageError(f"Request '{request.id}' is already running: give each request its own id.")
        key = self._keys[request.id] = f"{request.id}#{next(self._numbers)}"
        starts = request.partial or [Completion()] * len(request.seeds)
        self._copies[key] = [GrowingCompletion.copy_of(part) for part in starts]
        try:
            return await self._peer.call("generate", request, key)
        finally:
            if not self._peer.failure:
                del self._keys[request.id], self._copies[key]

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        with contextlib.suppress(RunError):
            await asyncio.shield(self._fetch_new_tokens())
        return {name: tuple(copy.so_far() for copy in self._copies[key]) for name, key in self._keys.items()}

    async def pause(self) -> None:
        await self._peer.call("pause")

    async def resume(self) -> None:
        self._free_gpu()
        await self._peer.call("resume")

    async def tokens_generated(self) -> int:
        return await self._peer.call("tokens_generated")

    async def cache_use(self) -> CacheUse:
        return await self._peer.call("cache_use")

    def publish(self, version: int, weights: Weights) -> None:
        check_weights(weights.shapes, self._spec.hf_config)
        if self._sender is None or self._peer.failure:
            raise RunError(self._peer.failure or f"{self.name} has not been started.")
        try:
            self._free_gpu()
            self._submit("begin_update", version, dict(weights.shapes)).result()
            for bucket in buckets(weights, self._spec.dtype):
                received = self._submit("receive", self._sender.update_info(bucket))
                self._sender.send(bucket)
                sent = checksums(bucket) if self._spec.verify_weights else {}
                for theirs in received.result():
                    if wrong := [name for name in sent if theirs.get(name) != sent[name]]:
                        raise RunError(f"{self.name} received other values than were sent for {wrong[0]}.")
            self._submit("finish_update").result()
        except BaseException as error:
            # Half an update is no model at all.
            self.loop.call_soon_threadsafe(self._peer.fail, f"lost a weight update: {error}")
            raise

    async def close(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
        await self._peer.close()
        sender, self._sender = self._sender, None
        if sender is not None:
            await on_daemon_thread(sender.close)

    def _make_sender(self) -> Sender:
        if self._spec.transport == "gloo":
            return GlooSender(self._address, self._spec.tensor_parallel)
        device = torch.device(f"cuda:{self._gpu}")
        if self._spec.transport == "ipc":
            return IpcSender(device)
        return NcclSender(self._address, self._spec.tensor_parallel, device, self._index)

    def _free_gpu(self) -> None:
        """An engine on the learner's GPU needs the memory that PyTorch keeps for later."""
        if self._spec.sleeps:
            torch.cuda.empty_cache()

    def _submit(self, method: str, *args: Any) -> concurrent.futures.Future[Any]:
        async def step() -> Any:
            try:
                return await self._peer.call(method, *args)
            except (RunError, UsageError) as error:
                # Killing the process also frees the learner's thread, if that is still sending.
                self._peer.fail(f"lost a weight update: {error}")
                raise RunError(self._peer.failure) from None

        return asyncio.run_coroutine_threadsafe(step(), self.loop)

    async def _follow(self) -> None:
        with contextlib.suppress(RunError):
            while True:
                await asyncio.sleep(FOLLOW_SECONDS)
                if self._keys:
                    await self._fetch_new_tokens()

    async def _fetch_new_tokens(self) -> None:
        async with self._fetching:
            for key, additions in (await self._peer.call("new_tokens")).items():
                for copy, addition in zip(self._copies.get(key, ()), additions, strict=False):
                    copy.extend(addition)

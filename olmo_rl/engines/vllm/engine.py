"""vLLM's `AsyncLLM` as a hosted engine. It starts with no weights of its own, and takes ids in and gives ids out."""

import asyncio
import contextlib
import itertools
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from olmo_rl.engines.checks import starting_completions
from olmo_rl.engines.embedded.stops import StopStrings
from olmo_rl.engines.growing import GrowingCompletion
from olmo_rl.engines.protocol import CacheUse, Request
from olmo_rl.engines.spec import EngineSpec
from olmo_rl.engines.top_tokens import TopTokenLog
from olmo_rl.engines.updates.parcels import Parcel
from olmo_rl.engines.vllm.arguments import engine_arguments
from olmo_rl.engines.vllm.statistics import CacheLogger
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import scratch_folder
from olmo_rl.types import Completion

LOWEST_TEMPERATURE = 0.01
"""vLLM silently raises a lower one, other than 0, to this."""


class VllmEngine:
    """Each sample is one of vLLM's requests; its prefix cache gives a group one prefill."""

    def __init__(self, spec: EngineSpec, folder: Path) -> None:
        self._spec, self._folder = spec, folder
        self._stops = StopStrings(folder, spec.hf_config.vocab_size)
        self._open: dict[str, list[GrowingCompletion]] = {}
        self._cache = CacheLogger()
        self._numbers = itertools.count()
        self._drawn = self._updates = self._version = self._next_version = 0
        # Samples wait here and not in vLLM, to get the cache salt of the weights that they start on. Urgent ones have
        # places of their own, since vLLM never stops a running request to make room for a waiting one.
        self._places = {urgent: asyncio.Semaphore(spec.max_sequences) for urgent in (False, True)}
        self._serving = asyncio.Event()
        self._paused = self._updating = self._halted = False
        self._asleep: set[str] = set()
        self._settling = asyncio.Lock()

    async def start(self) -> None:
        os.environ["VLLM_RPC_BASE_PATH"] = str(scratch_folder())
        # On a CPU, making the config overwrites a start method that the user chose.
        chosen = {name: value for name, value in os.environ.items() if name == "VLLM_WORKER_MULTIPROC_METHOD"}
        config = AsyncEngineArgs(**engine_arguments(self._spec, self._folder)).create_engine_config()
        os.environ.update(chosen)
        try:
            self._llm = AsyncLLM.from_vllm_config(config, disable_log_stats=True, stat_loggers=[lambda *_: self._cache])
        except RuntimeError as error:
            # vLLM's core has printed the cause. Our own traceback would push that out of the lines that are quoted.
            raise RunError(f"vLLM did not start: {error}") from None
        await self._llm.collective_rpc("record_loads", args=(self._spec.verify_weights,))

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        if 0 < request.sampling.temperature < LOWEST_TEMPERATURE:
            raise UsageError(f"vLLM cannot sample below temperature {LOWEST_TEMPERATURE}. Use that, or 0 for greedy.")
        self._stops.watch(request.sampling.stop_strings)
        samples = self._open[request.id] = [GrowingCompletion.copy_of(part) for part in starting_completions(request)]
        top = TopTokenLog(len(samples)) if request.top_logprobs else None
        tasks = [
            asyncio.create_task(self._draw(request, index, sample, top))
            for index, sample in enumerate(samples)
            if not sample.finish
        ]
        try:
            await asyncio.gather(*tasks)
            completions = tuple(sample.so_far() for sample in samples)
            return top.attach_to(completions) if top else completions
        finally:
            del self._open[request.id]
            for task in tasks:
                task.cancel()

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        return {name: tuple(sample.so_far() for sample in samples) for name, samples in self._open.items()}

    async def pause(self) -> None:
        self._paused = True
        await self._settle()

    async def resume(self) -> None:
        self._paused = False
        await self._settle()

    async def tokens_generated(self) -> int:
        await self._llm.check_health()
        return self._drawn

    async def cache_use(self) -> CacheUse:
        return self._cache.take()

    async def connect(self, init_info: dict[str, Any]) -> None:
        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info))

    async def begin_update(self, version: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        await self.begin_changes(version, shapes)
        await self._llm.start_weight_update()

    async def receive(self, update_info: dict[str, Any]) -> list[dict[str, int]]:
        await self._llm.update_weights(WeightTransferUpdateRequest(update_info))
        return await self._llm.collective_rpc("take_checksums") if self._spec.verify_weights else []

    async def finish_update(self) -> None:
        await self._llm.finish_weight_update(weight_version=str(self._next_version))
        for stale in await self._llm.collective_rpc("take_stale_parameters"):
            if stale:
                raise RunError(f"The update left {len(stale)} of vLLM's parameters as they were, such as {stale[0]}.")
        await self.finish_changes()

    async def begin_changes(self, version: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._updating, self._next_version = True, version
        await self._settle()

    async def apply_changes(self, parcel: Parcel) -> list[str]:
        entries = [tuple(entry) for entry in parcel.entries]
        (wrong,) = await self._llm.collective_rpc("apply_parcel", args=(entries, parcel.buffer.numpy().tobytes()))
        return wrong

    async def finish_changes(self) -> None:
        self._updating, self._version = False, self._next_version
        self._updates += 1
        await self._settle()

    async def _settle(self) -> None:
        """Brings vLLM to the state that `_paused` and `_updating` call for."""
        async with self._settling:
            if self._paused or self._updating:
                await self._halt()
            if self._updating:
                await self._wake({"weights"})
            elif not self._paused:
                await self._wake({"weights", "kv_cache"})
                await self._llm.resume_generation()
                self._halted = False
                if self._updates:
                    self._serving.set()
            elif self._spec.sleeps and "weights" not in self._asleep:
                # Drops the KV cache and moves the weights to main memory. Kept requests are computed again on waking.
                self._cache.note_sleep()
                await self._llm.sleep(level=1, mode="keep")
                self._asleep = {"weights", "kv_cache"}

    async def _halt(self) -> None:
        self._serving.clear()
        if self._halted:
            return
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        self._halted = True
        # The last outputs reached this process before that answer did. Once none is left to read, `partials` is whole,
        # and each token has been given the version that drew it.
        drawn = None
        while drawn != self._drawn:
            drawn = self._drawn
            await asyncio.sleep(0.005)

    async def _wake(self, tags: set[str]) -> None:
        if tags & self._asleep:
            await self._llm.wake_up(sorted(tags & self._asleep))
            self._asleep -= tags

    async def _draw(self, request: Request, index: int, sample: GrowingCompletion, top: TopTokenLog | None) -> None:
        sampling, seed, start = request.sampling, request.seeds[index], len(sample.tokens)
        if sample.tokens:
            # The same seed would use again the random numbers that drew the first tokens.
            seed = int(np.random.default_rng([seed, len(sample.tokens)]).integers(2**63))
        parameters = SamplingParams(
            max_tokens=sampling.max_tokens - len(sample.tokens),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=request.top_k or 0,
            seed=seed,
            stop_token_ids=list(sampling.stop_tokens),
            ignore_eos=True,
            detokenize=False,
            logprobs=request.top_logprobs,
            flat_logprobs=True,
            output_kind=RequestOutputKind.DELTA,
            # The prompt's last token is the first that predicts one of ours.
            routed_experts_prompt_start=len(request.prompt) + start - 1,
        )
        async with self._places[request.urgent]:
            while not self._serving.is_set():
                await self._serving.wait()
            prompt = tokens_input([*request.prompt, *sample.tokens], cache_salt=str(self._updates))
            number, adapter = str(next(self._numbers)), _lora_request(request.adapter)
            outputs = self._llm.generate(prompt, parameters, number, priority=-request.urgent, lora_request=adapter)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    self._extend(sample, output.outputs[0], sampling.stop_strings)
                    if top is not None:
                        _note_top_tokens(top, index, output.outputs[0].logprobs)
                    # vLLM gives all of a request's routes with its last token.
                    if (routes := output.outputs[0].routed_experts) is not None:
                        own = routes[: len(sample.tokens) - start].astype(np.uint8)
                        sample.set_routes(start, [route.tobytes() for route in own])
                    if sample.finish:
                        return

    def _extend(self, sample: GrowingCompletion, delta: Any, stop_strings: tuple[str, ...]) -> None:
        if delta.finish_reason not in (None, "stop", "length"):
            raise RunError(f"vLLM ended a request with '{delta.finish_reason}'.")
        for token, place in zip(delta.token_ids, delta.logprobs.start_indices, strict=True):
            sample.append(token, delta.logprobs.logprobs[place], self._version)
            self._drawn += 1
            # Not left to vLLM, which would miss a string that began before a partial completion was taken up again.
            if stop_strings and self._stops.may_end[token]:
                reach = max(len(string.encode()) for string in stop_strings) + 1
                if self._stops.found(stop_strings, np.array(sample.tokens[-reach:])):
                    sample.finish = "stop"
                    return
        sample.finish = delta.finish_reason


def _lora_request(folder: str | None) -> LoRARequest | None:
    """vLLM knows an adapter by a positive 32-bit number."""
    return None if folder is None else LoRARequest(folder, zlib.crc32(folder.encode()) // 4 + 1, folder)


def _note_top_tokens(log: TopTokenLog, sample: int, drawn: Any) -> None:
    """At each position, vLLM lists the token that it drew, and then the likeliest."""
    for start, end in zip(drawn.start_indices, drawn.end_indices, strict=True):
        log.note_draw(sample, drawn.token_ids[start + 1 : end], drawn.logprobs[start + 1 : end])

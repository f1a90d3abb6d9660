"""Sampling clients, and their requests."""

import asyncio
import contextlib
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from tinker import types

from olmo_rl.engines import protocol
from olmo_rl.errors import UsageError
from olmo_rl.learner.origin import check_base
from olmo_rl.learner.shared_base import PromptScores
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.peft_folder import SETTINGS_FILE, TENSORS_FILE
from olmo_rl.serve import protobuf, stability
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.checkpoints import Address
from olmo_rl.serve.messages import Body, not_served, parse, read_body, required
from olmo_rl.serve.prompt_scores import PromptScorer
from olmo_rl.serve.results import Answer
from olmo_rl.serve.routes.table import route
from olmo_rl.serve.sessions import SamplerWeights
from olmo_rl.store.files import explaining_write_errors


class SamplingRoutes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._prompt_scorer = PromptScorer(backend.turns)
        self._queued_samples = 0

    def routes(self) -> list[Route]:
        return [
            route("POST", "create_sampling_session", self.create_sampler),
            route("GET", "samplers/{id}", self.describe_sampler),
            route("POST", "asample", self.submit),
        ]

    async def create_sampler(self, request: Request) -> Any:
        backend, message = self._backend, parse(types.CreateSamplingSessionRequest, await read_body(request))
        session = backend.sessions.owner(message.session_id)
        sampler_id = f"{session.id}:sampler:{message.sampling_session_seq_id}"
        if message.base_model is not None or message.model_path is None:
            backend.model.require(message.base_model or "")
        if sampler_id not in session.samplers:
            weights = SamplerWeights()
            if message.model_path is not None:
                # A copy, since the checkpoint may be deleted or replaced while the sampler lives.
                weights = SamplerWeights(f"{sampler_id}:{uuid.uuid4().hex}", message.model_path)
                assert weights.adapter is not None
                target = backend.scratch.path(weights.adapter)
                await asyncio.to_thread(self._copy_adapter, Address.parse(message.model_path), target)
                backend.scratch.add(weights.adapter)
            session.samplers[sampler_id] = weights
        return types.CreateSamplingSessionResponse(sampling_session_id=sampler_id)

    async def describe_sampler(self, request: Request) -> Any:
        sampler_id = request.path_params["id"]
        path = self._backend.sessions.sampler(sampler_id).path
        return {"sampler_id": sampler_id, "base_model": self._backend.model.name, "model_path": path}

    async def submit(self, request: Request) -> Any:
        backend, limits, body = self._backend, self._backend.limits, await read_body(request)
        sampler_id = required(body, "sampling_session_id", str)
        session, weights = backend.sessions.owner(sampler_id), backend.sessions.sampler(sampler_id)
        request_id = f"{sampler_id}:{required(body, 'seq_id', int)}"
        samples = required({"num_samples": 1} | body, "num_samples", int)
        if not 1 <= samples <= limits.samples:
            raise UsageError(f"num_samples must be from 1 to {limits.samples} (limits.samples), not {samples}.")
        if request_id not in backend.results:
            if self._queued_samples and self._queued_samples + samples > limits.queued_samples:
                return JSONResponse({"detail": "The server's limits.queued_samples is reached. Ask again."}, 429)

            def forget(task: asyncio.Task[None]) -> None:
                self._queued_samples -= samples
                session.samples.pop(request_id, None)

            self._queued_samples += samples
            task = backend.results.start(request_id, lambda: self._sample(request_id, weights, body))
            session.samples[request_id] = task
            task.add_done_callback(forget)
        return {"request_id": request_id, "sample_sequence_ids": stability.sequence_ids(request_id, samples)}

    def _copy_adapter(self, address: Address, target: Path) -> None:
        with self._backend.store.reading(address) as (folder, record), explaining_write_errors(target):
            check_base(folder, self._backend.origin)
            self._backend.check_adapter(LoraConfig(**record.lora))
            target.mkdir(parents=True)
            for name in (SETTINGS_FILE, TENSORS_FILE):
                shutil.copyfile(folder / name, target / name)

    async def _sample(self, request_id: str, weights: SamplerWeights, body: Body) -> Answer:
        scratch, message = self._backend.scratch, parse(types.SampleRequest, body)
        if weights.adapter is not None and weights.adapter not in scratch:
            raise UsageError(
                "This sampler's weights were deleted to stay within the server's limits.scratch_gib, as those unused "
                "longest. Raise that, or keep weights under a name with save_weights_for_sampler."
            )
        with scratch.holding(weights.adapter) if weights.adapter else contextlib.nullcontext() as folder:
            request = self._engine_request(request_id, message, None if folder is None else str(folder))
            completions = await self._backend.turns.generate(request)
            response = protobuf.write_samples(completions, message.topk_sample_logprobs)
            if message.prompt_logprobs or message.topk_prompt_logprobs:
                await self._score_prompt(response, message, request.prompt, folder)
        if message.record_stability_info:
            stability.record(scratch, request_id, completions)
        return response.SerializeToString()

    async def _score_prompt(self, response: Any, message: Any, prompt: tuple[int, ...], adapter: Path | None) -> None:
        top, last = message.topk_prompt_logprobs, message.prompt_logprobs_last_n
        first = 1 if last is None else len(prompt) - last
        if len(prompt) > 1:
            scores = await self._prompt_scorer.score(adapter, prompt, first, top)
        else:  # Nothing comes before its one token.
            scores = PromptScores(np.zeros((1, 1 + top)), np.zeros((1, 1 + top)))
        protobuf.add_prompt_scores(response, scores, first, bool(message.prompt_logprobs))

    def _engine_request(self, request_id: str, message: Any, adapter: str | None) -> protocol.Request:
        model, asked = self._backend.model, message.sampling_params
        for name in ("target_prompt_logprobs", "prompt_alt_tokens_k", "model_path", "base_model"):
            if getattr(message, name):
                raise not_served(f"A sample's {name}")
        for chunk in message.prompt.chunks:
            if chunk.type != "encoded_text":
                raise not_served(f"A chunk of type '{chunk.type}'", "The model reads only text.")
        prompt = tuple(message.prompt.to_ints())
        max_tokens = max(1, model.context - len(prompt)) if asked.max_tokens is None else asked.max_tokens
        if len(prompt) + max_tokens > model.context:
            raise UsageError(
                f"The prompt's {len(prompt):,} tokens and {max_tokens:,} more pass the server's limit of "
                f"{model.context:,} (limits.context). A sample needs room for max_tokens, and compute_logprobs for one."
            )

        stops = [asked.stop] if isinstance(asked.stop, str) else list(asked.stop or ())
        stop_tokens = [stop for stop in stops if isinstance(stop, int)]
        if stops or asked.stop is None:  # Only an empty list goes past the end of a sequence.
            stop_tokens += model.stop_tokens
        stop_strings = tuple(stop for stop in stops if isinstance(stop, str))
        sampling = protocol.Sampling(max_tokens, asked.temperature, asked.top_p, tuple(stop_tokens), stop_strings)

        random = np.random.default_rng(None if asked.seed is None else asked.seed % 2**64)
        seeds = tuple(random.integers(2**63, size=message.num_samples).tolist())
        top_k = None if asked.top_k in (-1, 0) else min(asked.top_k, model.vocab_size)
        self._check_scoring(message, len(prompt))
        top = max(message.topk_sample_logprobs, stability.TOP_COUNT if message.record_stability_info else 0)
        return protocol.Request(request_id, prompt, seeds, sampling, adapter=adapter, top_k=top_k, top_logprobs=top)

    def _check_scoring(self, message: Any, prompt_length: int) -> None:
        most = min(self._backend.limits.top_logprobs, self._backend.model.vocab_size)
        for name in ("topk_sample_logprobs", "topk_prompt_logprobs"):
            if not 0 <= (count := getattr(message, name)) <= most:
                raise UsageError(f"{name} must be from 0 to {most} (limits.top_logprobs), not {count}.")
        last = message.prompt_logprobs_last_n
        if last is not None and not 1 <= last < prompt_length:
            raise UsageError(f"prompt_logprobs_last_n must be from 1 to {prompt_length - 1} here, not {last}.")

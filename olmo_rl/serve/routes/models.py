"""Making a training client's model, afresh or from a checkpoint."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from safetensors.numpy import load_file
from starlette.requests import Request
from starlette.routing import Route
from tinker import types

from olmo_rl.errors import UsageError
from olmo_rl.learner.origin import check_base
from olmo_rl.nn.config import LoraConfig
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.checkpoints import OPTIMIZER_FILE, TRAINING, Address, RunRecord
from olmo_rl.serve.messages import Body, not_served, parse, read_body, required
from olmo_rl.serve.ordering import CallOrder
from olmo_rl.serve.results import Answer
from olmo_rl.serve.routes.table import route
from olmo_rl.serve.sessions import Session, TrainingModel
from olmo_rl.serve.worker import Arrays, Worker, read_arrays


class _Start(NamedTuple):
    """What a new model starts from."""

    lora: LoraConfig
    user_metadata: dict[str, Any] | None
    seed: int = 0
    adapter: Arrays | None = None
    optimizer: Arrays | None = None


class ModelRoutes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> list[Route]:
        return [
            route("POST", "create_model", lambda request: self._submit(request, self._fresh)),
            route("POST", "load_weights", lambda request: self._submit(request, self._saved)),
            route("POST", "get_info", self.get_info),
        ]

    async def get_info(self, request: Request) -> Any:
        served = self._backend.model
        run = self._backend.sessions.model(required(await read_body(request), "model_id", str)).run
        return {
            "model_id": run.model_id,
            "model_name": served.name,
            "model_data": {"model_name": served.name, "tokenizer_id": served.tokenizer},
            "is_lora": True,
            "lora_rank": run.lora["rank"],
        }

    async def _submit(self, request: Request, find_start: Callable[[Body], Awaitable[_Start]]) -> Any:
        body = await read_body(request)
        session = self._backend.sessions.owner(required(body, "session_id", str))
        number = required(body, "model_seq_id", int)
        if not 0 <= number < 10**18:
            raise UsageError(f"model_seq_id must be from 0 to 10^18, not {number}.")
        model_id = f"{session.id}:train:{number}"  # The SDK works this out for itself.

        async def work() -> Answer:
            await self._create(session, model_id, await find_start(body))
            return {"model_id": model_id}

        if model_id not in session.creations:
            session.creations[model_id] = self._backend.results.start(model_id, work)
        return {"request_id": model_id, "model_id": model_id}

    async def _fresh(self, body: Body) -> _Start:
        message = parse(types.CreateModelRequest, body)
        self._backend.model.require(message.base_model)
        _require_adam(message.optimizer_config)
        if (asked := message.lora_config) is None:
            raise not_served("Training without LoRA", "Use `olmo-rl train` for that.")
        lora = LoraConfig(asked.rank, attention=asked.train_attn, mlp=asked.train_mlp, unembedding=asked.train_unembed)
        return _Start(lora, message.user_metadata, secrets.randbits(32) if asked.seed is None else asked.seed)

    async def _saved(self, body: Body) -> _Start:
        message = parse(types.LoadWeightsRequest, body)
        if message.base_model is not None:
            self._backend.model.require(message.base_model)
        _require_adam(message.optimizer_config)
        address = Address.parse(message.path)
        if message.optimizer and address.kind != TRAINING:
            raise UsageError(f"{address} holds no optimizer. Load only its weights, or give a path from save_state.")

        def read() -> _Start:
            with self._backend.store.reading(address) as (folder, record):
                check_base(folder, self._backend.origin)
                adapter = read_arrays(folder)[0]
                optimizer = load_file(folder / OPTIMIZER_FILE) if message.optimizer else None
            return _Start(LoraConfig(**record.lora), message.user_metadata, 0, adapter, optimizer)

        return await asyncio.to_thread(read)

    async def _create(self, session: Session, model_id: str, start: _Start) -> None:
        backend, limits = self._backend, self._backend.limits
        backend.check_adapter(start.lora)
        if len(backend.open_models) >= limits.models:
            raise UsageError(
                f"The server holds {limits.models} training clients, all that its limits.models allows. "
                "Closing a ServiceClient frees those that it made."
            )
        lora = dataclasses.asdict(start.lora)
        run = RunRecord(model_id, backend.model.name, lora, time.time(), start.user_metadata)
        backend.open_models.add(model_id)
        try:
            await asyncio.to_thread(backend.store.add_run, run)
            await backend.turns.learn(Worker.create, model_id, lora, start.seed, start.adapter, start.optimizer)
        except BaseException:
            backend.open_models.discard(model_id)
            raise
        session.models[model_id] = TrainingModel(run, CallOrder(model_id, backend.results, limits))


def _require_adam(config: Any) -> None:
    if config is not None and config.type != "adamw":
        raise not_served(f"The optimizer '{config.type}'", "Use Adam, the default.")

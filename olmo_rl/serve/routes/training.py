"""A training client's numbered calls: passes, steps and saves."""

import asyncio
import functools
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.routing import Route
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from olmo_rl.errors import RunError, UsageError, suggest
from olmo_rl.objectives.losses import LOSSES, resolve_loss
from olmo_rl.serve import protobuf
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.checkpoints import SAMPLER, TRAINING, Address, CheckpointRecord, expiry
from olmo_rl.serve.messages import Body, not_served, parse, read_body, required
from olmo_rl.serve.results import Answer
from olmo_rl.serve.routes.table import Handler, route
from olmo_rl.serve.sessions import SamplerWeights, Session, TrainingModel
from olmo_rl.serve.stability import with_recorded_targets
from olmo_rl.serve.worker import STABLE_REINFORCE, PlainDatum, Worker

_ADAM_RANGES = {
    "learning_rate": (0, 1e3),
    "beta1": (0, 1),
    "beta2": (0, 1),
    "eps": (1e-37, 1e3),  # A smaller one is 0 in float32, and would divide a gradient of 0 by itself.
    "weight_decay": (0, 1e3),
    "grad_clip_norm": (0, math.inf),
}


class TrainingRoutes:
    """A call's number is taken before anything else is checked: a gap would hold up the client's later calls."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> list[Route]:
        return [
            route("POST", "forward_backward", self.submit_pass),
            route("POST", "optim_step", self._numbered(self._optim_step)),
            route("POST", "save_weights", self._numbered(self._save_state)),
            route("POST", "save_weights_for_sampler", self._numbered(self._save_for_sampler)),
            route("POST", "save_weights_external", self._numbered(self._save_externally)),
        ]

    async def submit_pass(self, request: Request) -> Any:
        body = await request.body()
        message = protobuf.read_request(body)
        calls = self._backend.sessions.model(message.model_id).calls
        return {"request_id": calls.submit(message.seq_id, functools.partial(self._pass, message), len(body))}

    def _numbered(self, work: Callable[[Session, TrainingModel, Body], Awaitable[Answer]]) -> Handler:
        async def submit(request: Request) -> Any:
            body = await read_body(request)
            model_id, number = required(body, "model_id", str), required(body, "seq_id", int)
            session, model = self._backend.sessions.owner(model_id), self._backend.sessions.model(model_id)
            call = functools.partial(work, session, model, body)
            return {"request_id": model.calls.submit(number, call, len(await request.body()))}

        return submit

    async def _pass(self, message: pb.ForwardBackwardRequest) -> Answer:
        backend, loss_fn = self._backend, message.loss_fn
        settings = protobuf.read_settings(message)
        needs, optional = _loss_inputs(loss_fn, settings)
        data = protobuf.read_data(message, backend.limits.request_mib)
        if not data:
            raise UsageError("The call has no data.")
        for index, datum in enumerate(data):
            if problem := _datum_problem(datum, loss_fn, needs, optional, backend.model.context):
                raise UsageError(f"Datum {index}: {problem}.")
        if loss_fn == STABLE_REINFORCE:
            data = await with_recorded_targets(backend.scratch, data, message.data)
        method = Worker.forward if message.forward_only else Worker.forward_backward
        logprobs, sums = await backend.turns.learn(method, message.model_id, data, loss_fn, settings)
        if loss_fn == STABLE_REINFORCE:
            logprobs = [rows[:, 0] for rows in logprobs]
        return protobuf.write_pass(logprobs, sums)

    async def _optim_step(self, session: Session, model: TrainingModel, body: Body) -> Answer:
        adam = parse(types.OptimStepRequest, body, "adam_params", "optimizer_params").optim_params
        if not isinstance(adam, types.AdamParams):
            raise not_served(f"The optimizer '{adam.type}'", "Use AdamParams.")
        for name, (least, bound) in _ADAM_RANGES.items():
            if not least <= (value := getattr(adam, name)) < bound:
                raise UsageError(
                    f"AdamParams.{name} cannot be {value}: give at least {least:g}, and less than {bound:g}. "
                    "No step was taken, and the gradient is kept."
                )
        betas = (adam.beta1, adam.beta2)
        settings = {"lr": adam.learning_rate, "betas": betas, "eps": adam.eps, "weight_decay": adam.weight_decay}
        clip = adam.grad_clip_norm or None
        return {
            "metrics": {
                "grad_norm": await self._backend.turns.learn(Worker.optim_step, model.run.model_id, settings, clip)
            }
        }

    async def _save_state(self, session: Session, model: TrainingModel, body: Body) -> Answer:
        message = parse(types.SaveWeightsRequest, body)
        name = f"call-{message.seq_id}" if message.path is None else message.path
        return await self._save(model, Address(model.run.model_id, TRAINING, name), message, message.overwrite)

    async def _save_for_sampler(self, session: Session, model: TrainingModel, body: Body) -> Answer:
        message, model_id = parse(types.SaveWeightsForSamplerRequest, body), model.run.model_id
        if message.path is not None:
            if message.kind == "inflight":
                raise not_served("A named sampler of kind 'inflight'", "Leave the name out.")
            return await self._save(model, Address(model_id, SAMPLER, message.path), message, overwrite=False)

        scratch, sampler_id = self._backend.scratch, f"{model_id}:sampler:{message.seq_id}"
        await self._backend.turns.learn(Worker.write, model_id, str(scratch.path(sampler_id)), False)
        scratch.add(sampler_id)
        weights = model.inflight if message.kind == "inflight" else SamplerWeights()
        weights.adapter = sampler_id
        session.samplers[sampler_id] = weights
        return {"sampling_session_id": sampler_id}

    async def _save_externally(self, session: Session, model: TrainingModel, body: Body) -> Answer:
        raise not_served("save_weights_external", "Each checkpoint in the server's folder is a PEFT adapter already.")

    async def _save(self, model: TrainingModel, address: Address, message: Any, overwrite: bool) -> Answer:
        backend, store, run = self._backend, self._backend.store, model.run
        record = CheckpointRecord(
            run.base_model, run.lora, time.time(), expiry(message.ttl_seconds), message.user_metadata
        )
        if not overwrite and await asyncio.to_thread(store.exists, address):
            advice = ", or pass overwrite=True" if address.kind == TRAINING else ", or delete that one"
            raise UsageError(f"{address} exists already. Choose another name{advice}.")
        draft = store.new_draft()
        try:
            await backend.turns.learn(Worker.write, run.model_id, str(draft), address.kind == TRAINING)
        except RunError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        await backend.before_stopping(asyncio.to_thread(store.commit, draft, address, record, backend.origin))
        return {"path": str(address)}


def _loss_inputs(loss_fn: str, settings: dict[str, float]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs that a loss needs, and those that it may be given besides."""
    if loss_fn == STABLE_REINFORCE:
        if settings:
            raise not_served(f"The setting '{next(iter(settings))}' of {STABLE_REINFORCE}", "It has none here.")
        return ("target_tokens", "advantages"), ("logprobs",)  # The sampler's own record stands in for those.
    if loss_fn not in LOSSES:
        raise not_served(f"The loss '{loss_fn}'", suggest(loss_fn, [*LOSSES, STABLE_REINFORCE]))
    return ("target_tokens", *resolve_loss(loss_fn, settings)[1]), ()


def _datum_problem(
    datum: PlainDatum, loss_fn: str, needs: tuple[str, ...], optional: tuple[str, ...], context: int
) -> str | None:
    tokens, inputs = datum
    if len(tokens) > context:
        return f"it has {len(tokens):,} tokens, and the server's limit is {context:,}"
    for name in (*needs, *inputs):
        if name not in inputs:
            return f"loss_fn_inputs lacks '{name}', which {loss_fn} needs"
        if name not in (*needs, *optional):
            return f"{loss_fn} does not read '{name}'. Remove it from loss_fn_inputs"
        if inputs[name].shape != inputs["target_tokens"].shape:
            return f"{name} has the shape {inputs[name].shape}, but target_tokens has {inputs['target_tokens'].shape}"
    if inputs["target_tokens"].ndim != 1 and loss_fn != "cross_entropy":
        return f"only cross_entropy takes several targets at a position, and not {loss_fn}"
    return None

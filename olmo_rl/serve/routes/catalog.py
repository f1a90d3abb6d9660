"""The `RestClient`'s routes: listing training runs and checkpoints, and deleting checkpoints."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.routing import Route
from tinker import types

from olmo_rl.errors import UsageError
from olmo_rl.serve.checkpoints import SAMPLER, TRAINING, Address, CheckpointRecord, CheckpointStore, RunRecord, expiry
from olmo_rl.serve.messages import not_served, read_body, required
from olmo_rl.serve.routes.table import route

_CHECKPOINT = "training_runs/{id}/checkpoints/{checkpoint:path}"


class CatalogRoutes:
    def __init__(self, store: CheckpointStore) -> None:
        self._store = store

    def routes(self) -> list[Route]:
        return [
            route("GET", "training_runs", lambda request: asyncio.to_thread(self.list_runs, request)),
            route("GET", "training_runs/{id}", lambda request: asyncio.to_thread(self.get_run, request)),
            route(
                "GET", "training_runs/{id}/checkpoints", lambda request: asyncio.to_thread(self.list_of_run, request)
            ),
            route("GET", "checkpoints", lambda request: asyncio.to_thread(self.list_all, request)),
            route("DELETE", _CHECKPOINT, lambda request: asyncio.to_thread(self.delete, request)),
            route("PUT", f"{_CHECKPOINT}/ttl", self.set_ttl),
            route("POST", "weights_info", self.weights_info),
        ]

    def list_runs(self, request: Request) -> Any:
        runs, cursor = _page(self._store.runs(), request)
        return types.TrainingRunsResponse(training_runs=[self._described_run(run) for run in runs], cursor=cursor)

    def get_run(self, request: Request) -> Any:
        return self._described_run(self._store.run(request.path_params["id"]))

    def list_of_run(self, request: Request) -> Any:
        found = self._store.checkpoints(request.path_params["id"])
        return types.CheckpointsListResponse(checkpoints=[self._described(*entry) for entry in found])

    def list_all(self, request: Request) -> Any:
        found = [entry for run in self._store.runs() for entry in self._store.checkpoints(run.model_id)]
        found, cursor = _page(sorted(found, key=lambda entry: -entry[1].created), request)
        return types.CheckpointsListResponse(checkpoints=[self._described(*entry) for entry in found], cursor=cursor)

    def delete(self, request: Request) -> Any:
        if request.path_params["checkpoint"].count("/") == 2 and request.url.path.endswith("/publish"):
            raise not_served("Publishing a checkpoint, or taking that back,")
        self._store.delete(self._address(request))
        return {}

    async def set_ttl(self, request: Request) -> Any:
        body = await read_body(request)
        seconds = None if body.get("ttl_seconds") is None else required(body, "ttl_seconds", int)
        await asyncio.to_thread(self._store.set_expiry, self._address(request), expiry(seconds))
        return {}

    async def weights_info(self, request: Request) -> Any:
        address = Address.parse(required(await read_body(request), "tinker_path", str))
        record = await asyncio.to_thread(self._store.record, address)
        return types.WeightsInfoResponse(
            base_model=record.base_model,
            is_lora=True,
            lora_rank=record.lora["rank"],
            train_attn=record.lora["attention"],
            train_mlp=record.lora["mlp"],
            train_unembed=record.lora["unembedding"],
        )

    def _address(self, request: Request) -> Address:
        """From a `checkpoint_id`, such as weights/final."""
        model_id = self._store.run(request.path_params["id"]).model_id
        kind, slash, name = request.path_params["checkpoint"].partition("/")
        if not slash:
            raise UsageError(f"Name the checkpoint as {TRAINING}/{kind} or {SAMPLER}/{kind}.")
        return Address(model_id, kind, name)

    def _described_run(self, run: RunRecord) -> Any:
        found = self._store.checkpoints(run.model_id)
        latest = {address.kind: (address, record) for address, record in reversed(found)}
        return types.TrainingRun(
            training_run_id=run.model_id,
            base_model=run.base_model,
            model_owner="local",
            is_lora=True,
            lora_rank=run.lora["rank"],
            last_request_time=_date(found[0][1].created if found else run.created),
            last_checkpoint=self._described(*latest[TRAINING]) if TRAINING in latest else None,
            last_sampler_checkpoint=self._described(*latest[SAMPLER]) if SAMPLER in latest else None,
            user_metadata={key: str(value) for key, value in (run.user_metadata or {}).items()} or None,
        )

    def _described(self, address: Address, record: CheckpointRecord) -> Any:
        return types.Checkpoint(
            checkpoint_id=f"{address.kind}/{address.name}",
            checkpoint_type="training" if address.kind == TRAINING else "sampler",
            time=_date(record.created),
            tinker_path=str(address),
            size_bytes=self._store.size(address),
            user_metadata=record.user_metadata,
            expires_at=None if record.expires is None else _date(record.expires),
            base_model=record.base_model,
        )


def _page(entries: Sequence[Any], request: Request) -> tuple[list[Any], Any]:
    query = {"limit": "100", "offset": "0", **request.query_params}
    if "project_id" in query:
        raise UsageError("This server has no projects. Leave project_id out.")
    if not all(query[name].isdecimal() and len(query[name]) < 19 for name in ("limit", "offset")):
        raise UsageError("limit and offset must be whole numbers from 0 up.")
    limit, offset = int(query["limit"]), int(query["offset"])
    return list(entries[offset : offset + limit]), types.Cursor(offset=offset, limit=limit, total_count=len(entries))


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

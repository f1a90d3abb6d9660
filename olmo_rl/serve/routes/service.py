"""Sessions, futures, and what a client asks as it starts."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from tinker import types

from olmo_rl.serve.backend import Backend
from olmo_rl.serve.messages import read_body, required
from olmo_rl.serve.routes.table import Handler, route

POLL_SECONDS = 30.0
"""How long a request is held open. The SDK gives one up after 45 s, and asks again at once after an answer."""


class ServiceRoutes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> list[Route]:
        model = self._backend.model
        served = {"model_name": model.name, "max_context_length": model.context, "trainable": True, "sampleable": True}
        return [
            route("GET", "healthz", _always({"status": "ok"})),
            route("GET", "get_server_capabilities", _always({"supported_models": [served]})),
            route("POST", "client/config", _always({})),
            route("POST", "client/dynamic_config", _always({"sample_cancel_enabled": True})),
            route("POST", "telemetry", _always({"status": "accepted"})),
            route("POST", "create_session", self.create_session),
            route("POST", "session_heartbeat", self.heartbeat),
            route("POST", "sessions/{id}/finish", self.finish),
            route("POST", "retrieve_future", self.retrieve_future),
            route("POST", "cancel_future", self.cancel_future),
        ]

    async def create_session(self, request: Request) -> Any:
        return types.CreateSessionResponse(session_id=self._backend.sessions.open().id)

    async def heartbeat(self, request: Request) -> Any:
        if self._backend.sessions.find(required(await read_body(request), "session_id", str)) is None:
            return JSONResponse({"detail": "The session has ended."}, 410)
        return {}

    async def finish(self, request: Request) -> Any:
        if session := self._backend.sessions.find(request.path_params["id"]):
            await asyncio.wait([self._backend.end_session(session)], timeout=POLL_SECONDS)
        return {}

    async def retrieve_future(self, request: Request) -> Any:
        request_id = required(await read_body(request), "request_id", str)
        self._backend.sessions.find(request_id)
        answer = await self._backend.results.fetch(request_id, POLL_SECONDS)
        return JSONResponse({"queue_state": "active"}, 408) if answer is None else answer

    async def cancel_future(self, request: Request) -> Any:
        """Only a sample can be given up. A training call is part of an order."""
        request_id = required(await read_body(request), "request_id", str)
        session = self._backend.sessions.find(request_id)
        if session is not None and request_id in session.samples:
            self._backend.results.cancel(request_id, "The sample was cancelled.")
        return {}


def _always(answer: dict[str, Any]) -> Handler:
    async def handler(request: Request) -> Any:
        return answer

    return handler

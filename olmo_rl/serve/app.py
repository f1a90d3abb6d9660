"""The web application: the key, the routes, and how a refusal is worded."""

import hmac
import logging

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from olmo_rl.errors import RunError, UsageError
from olmo_rl.run.logs import printable
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.messages import not_served
from olmo_rl.serve.routes.catalog import CatalogRoutes
from olmo_rl.serve.routes.models import ModelRoutes
from olmo_rl.serve.routes.sampling import SamplingRoutes
from olmo_rl.serve.routes.service import ServiceRoutes
from olmo_rl.serve.routes.training import TrainingRoutes

log = logging.getLogger(__name__)

_READ_ANYWAY_MIB = 128
"""A call that is too large by less than this is still read, so that its refusal takes its place in the order."""


def build_app(backend: Backend, key: str) -> Starlette:
    subjects = (ServiceRoutes(backend), ModelRoutes(backend), TrainingRoutes(backend), SamplingRoutes(backend))
    routes = [route for subject in (*subjects, CatalogRoutes(backend.store)) for route in subject.routes()]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_RequireKey, key=key)],
        exception_handlers=dict.fromkeys((HTTPException, UsageError, RunError, ClientDisconnect, Exception), _refusal),
        max_body_size=(backend.limits.request_mib + _READ_ANYWAY_MIB) * 2**20,
    )


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-api-key", "")
        if hmac.compare_digest(given.encode("latin-1"), self._key):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse({"detail": "Wrong key. Set TINKER_API_KEY to this server's."}, 401)
            await refusal(scope, receive, send)


async def _refusal(request: Request, error: Exception) -> Response:
    """Never a 409 or a 5xx, which the SDK would try again for minutes."""
    status, reason = 400, str(error)
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        status, reason = 404, str(not_served(f"{request.method} {request.url.path}"))
    elif isinstance(error, HTTPException):
        status, reason = error.status_code, error.detail
    elif not isinstance(error, UsageError | RunError | ClientDisconnect):
        log.error("%s failed with %r. serve.log has the traceback.", request.url.path, error)
        reason = f"The server failed with {error!r}. Its log has more."
    return JSONResponse({"detail": printable(reason)}, status)

"""How a handler becomes a route. It returns JSON, protobuf bytes or a whole response, or raises a `UsageError`."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

Handler = Callable[[Request], Awaitable[Any]]


def route(method: str, path: str, handler: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        answer = await handler(request)
        if isinstance(answer, Response):
            return answer
        if isinstance(answer, bytes):
            return Response(answer, media_type="application/x-protobuf")
        return JSONResponse(answer if isinstance(answer, dict) else answer.model_dump(mode="json"))

    return Route(f"/api/v1/{path}", endpoint, methods=[method])

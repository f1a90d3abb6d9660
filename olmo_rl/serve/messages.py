"""JSON requests, read into the SDK's own types."""

import json
from typing import Any, TypeVar

import pydantic
from starlette.requests import Request

from olmo_rl.errors import UsageError

Message = TypeVar("Message", bound=pydantic.BaseModel)
Body = dict[str, Any]


async def read_body(request: Request) -> Body:
    try:
        body = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The request is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise UsageError("The request must be a JSON object.")
    return body


def parse(kind: type[Message], body: Body, *aliases: str) -> Message:
    """A later SDK may send fields that this one lacks. They pass if they are empty, and so ask for nothing."""
    known = {*kind.model_fields, *aliases}
    for name, value in body.items():
        if name not in known and value:
            raise not_served(f"The request's field '{name}'")
    try:
        return kind.model_validate({name: value for name, value in body.items() if name in known})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"The request's {'.'.join(map(str, first['loc']))} is wrong: {first['msg']}.") from None


def required(body: Body, name: str, kind: type) -> Any:
    """One field, ahead of the rest: it tells whose request this is, and so where a refusal must go."""
    value = body.get(name)
    if type(value) is not kind:
        raise UsageError(f"The request needs the field '{name}', of type {kind.__name__}.")
    return value


def not_served(what: str, advice: str = "") -> UsageError:
    return UsageError(f"{what} is not served by olmo-rl. {advice}".strip())

"""Running several calls at once, so that none outlives the failure of another."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def together(call: Callable[..., Coroutine[Any, Any, T]], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
    """The result for each tuple of arguments. The first error cancels the other calls, and is raised as it is."""
    if len(arguments) == 1:
        return [await call(*arguments[0])]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call(*each)) for each in arguments]
    except ExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_error  # Outside the handler, so that it keeps its own cause.

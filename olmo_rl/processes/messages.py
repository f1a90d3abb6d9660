"""What a `Peer` and the process that it calls say to each other: pickles, each after its length."""

import asyncio
import pickle
from typing import Any, NamedTuple

CALLER_VARIABLE = "OLMO_RL_CALLER"
"""Tells a new process where to dial back, and the key to prove itself with: `address port key`."""


class Call(NamedTuple):
    number: int
    method: str | None
    """None cancels the call of this number."""
    arguments: tuple[Any, ...] = ()


class Answer(NamedTuple):
    number: int
    value: Any
    """What the method returned, or its error's message."""
    error: type[Exception] | None = None


def write_message(writer: asyncio.StreamWriter, message: Call | Answer) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    writer.write(len(data).to_bytes(8, "little") + data)


async def read_message(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(8), "little")
    return pickle.loads(await reader.readexactly(length))

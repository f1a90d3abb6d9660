"""Plain values over a descriptor, each after its length. Unlike unpickling, reading one runs no code."""

import marshal
import os
from typing import Any

_LENGTH_BYTES = 8


def frame(value: Any) -> bytes:
    data = marshal.dumps(value)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def send(self, value: Any) -> None:
        data = frame(value)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def receive(self) -> Any:
        return marshal.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))

    def _read(self, size: int) -> bytes:
        chunks = []
        while size:
            chunks.append(os.read(self._descriptor, min(size, 1 << 20)))
            if not chunks[-1]:
                raise EOFError
            size -= len(chunks[-1])
        return b"".join(chunks)

"""How buckets of weights reach an engine in another process, and the gloo way of doing so.

Each engine has a link of its own, so that one can die and come back while the others go on.
"""

import socket
import zlib
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from olmo_rl.distributed._upstream import gloo_group
from olmo_rl.distributed.buckets import Bucket

# The engine is killed when it stalls, which ends any wait on it long before this.
_TIMEOUT = timedelta(minutes=10)


class Sender(Protocol):
    """The learner's end. The two kinds of message are those of vLLM's weight-transfer API."""

    init_info: dict[str, Any]

    def connect(self) -> None:
        """Blocks until the engine, which has been given `init_info`, has joined."""

    def update_info(self, bucket: Bucket) -> dict[str, Any]:
        """What the engine must know to receive a bucket."""

    def send(self, bucket: Bucket) -> None:
        """Blocks until the engine, which has been given `update_info`, has the bucket."""

    def close(self) -> None:
        """From any thread, once the engine is gone."""


def describe(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": [name for name, _ in bucket],
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


def checksums(bucket: Bucket) -> dict[str, int]:
    """CRC-32 of each tensor's bytes."""
    return {name: zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data) for name, tensor in bucket}


def listen(address: str) -> socket.socket:
    """A socket for a store that would otherwise listen on every interface."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


class GlooSender:
    def __init__(self, address: str, receivers: int) -> None:
        listener = listen(address)
        self._address, self._size = address, 1 + receivers
        port = listener.getsockname()[1]
        self._store: dist.Store | None = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        self._group: Any = None
        self.init_info = {"master_address": address, "master_port": port, "world_size": self._size}

    def connect(self) -> None:
        assert self._store is not None
        self._group = gloo_group(self._store, 0, self._size, self._address, _TIMEOUT)

    def update_info(self, bucket: Bucket) -> dict[str, Any]:
        return describe(bucket)

    def send(self, bucket: Bucket) -> None:
        group = self._group
        for _, tensor in bucket:
            group.broadcast(tensor.cpu(), 0).wait()

    def start_sending(self, tensor: torch.Tensor, tag: int) -> dist.Work:
        """To a single receiver."""
        return self._group.send([tensor], 1, tag)

    def close(self) -> None:
        self._group = self._store = None


class GlooReceiver:
    def __init__(self, master_address: str, master_port: int, world_size: int, *, rank: int, address: str) -> None:
        store = dist.TCPStore(master_address, master_port, use_libuv=False)
        self._group = gloo_group(store, rank, world_size, address, _TIMEOUT)

    def receive(self, names: list[str], dtype_names: list[str], shapes: list[list[int]]) -> Bucket:
        bucket = []
        for name, dtype_name, shape in zip(names, dtype_names, shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype_name), device="cpu")
            self._group.broadcast(tensor, 0).wait()
            bucket.append((name, tensor))
        return bucket

    def start_receiving(self, tensor: torch.Tensor, tag: int) -> dist.Work:
        return self._group.recv([tensor], 0, tag)

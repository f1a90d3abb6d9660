"""A gloo group of our own, so that our messages between ranks are never matched with anyone else's collectives."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from olmo_rl.distributed import messages

T = TypeVar("T")


class ControlGroup:
    """Every rank builds it, and calls its methods, in the same order. On one process nothing is sent.

    Values are plain ones, as `messages` lists them.
    """

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # The watchdog ends a stuck run, and explains it; this timeout only has to be later.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self._group is None:
            return [value]
        return messages.all_gather(value, self._group, torch.device("cpu"))

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self._group is None:
            return value
        message = torch.from_numpy(messages.encode(value if self.rank == 0 else None))
        length = torch.tensor([len(message)])
        dist.broadcast(length, src=0, group=self._group)
        if self.rank != 0:
            message = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(message, src=0, group=self._group)
        return messages.decode(message.numpy())

    def scatter(self, value_for: Callable[[int], T]) -> T:
        """Gives each rank its own value. Only rank 0 calls `value_for`, and it holds one rank's value at a time."""
        if self.rank == 0:
            for rank in range(1, self.size):
                message = torch.from_numpy(messages.encode(value_for(rank)))
                dist.send(torch.tensor([len(message)]), rank, group=self._group)
                dist.send(message, rank, group=self._group)
            return value_for(0)
        length = torch.zeros(1, dtype=torch.int64)
        dist.recv(length, 0, group=self._group)
        message = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(message, 0, group=self._group)
        return messages.decode(message.numpy())

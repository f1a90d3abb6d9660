"""A gloo group of our own, so that small messages between ranks are never matched with anyone else's collectives."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class ControlGroup:
    """Every rank builds it, and calls its methods, in the same order. On one process they do nothing."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # The watchdog ends a stuck run, and explains it; this timeout only has to be later.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

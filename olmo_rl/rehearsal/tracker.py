"""Fake tensors that keep count of the memory that real ones would take."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

from olmo_rl.rehearsal._upstream import FakeTensor, FakeTensorMode, unset_fake_temporarily

_BLOCK_BYTES = 512
"""CUDA's caching allocator rounds every request up to this."""


class CountingFakeMode(FakeTensorMode):
    """Inside `counting()`, tensors have shapes and no values, and `peak` is the most bytes that were alive at once.

    torch's own `MemTracker` is a dispatch mode of its own, under which nothing gets compiled.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.alive = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._depth = 0

    def restart(self) -> None:
        """Forgets the tensors that are alive now, whenever they may be freed."""
        self._sizes = dict.fromkeys(self._sizes, 0)
        self.alive = self.peak = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            # FSDP frees and refills its gathered weights this way, which is no tensor operation.
            result = resize(storage, size)
            self._count(storage)
            return result

        # FSDP joins its mesh with tensor parallelism's, and a mesh looks for its rank in a tensor.
        real_mesh = unset_fake_temporarily()(DeviceMesh.__init__)
        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            mock.patch.object(DeviceMesh, "__init__", real_mesh),
            self,
        ):
            yield

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = super().dispatch(*args, **kwargs)
        finally:
            self._depth -= 1
        # To find a shape, the fake mode may take an operator apart. The real kernel has no such intermediates.
        if self._depth == 0:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, FakeTensor) and tensor.device.type != "meta":
                    self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key).atexit = False
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self.alive += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.alive)

    def _release(self, key: int) -> None:
        self.alive -= self._sizes.pop(key)

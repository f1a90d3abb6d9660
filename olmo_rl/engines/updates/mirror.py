"""The learner's copy of what the engines hold."""

from collections.abc import Iterator

import torch
from torch import Tensor

from olmo_rl.distributed.buckets import buckets
from olmo_rl.engines.updates.changes import Change, checksum, find_differences, sparse_change, sparse_size
from olmo_rl.types import Weights


class Mirror:
    """The last published `Weights`, in main memory. It tells what an update changes, and it can send them again to an
    engine that failed, with no second pass over the other learners."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.revision = 0
        """Grows whenever a value changes."""
        self._dtype = dtype
        self._device = torch.device("cpu")
        self._tensors: dict[str, Tensor] = {}
        self._checksums: dict[str, int] = {}

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """On the device that they came from."""
        for name in self.shapes:
            yield name, self._tensors[name].to(self._device)

    def update(self, weights: Weights) -> list[Change]:
        """Runs the one pass over `weights`, and returns how they differ from the last."""
        if dict(weights.shapes) != self.shapes:
            self.shapes, self._tensors = dict(weights.shapes), {}
        changes = []
        for bucket in buckets(weights, self._dtype):
            for name, tensor in bucket:
                self._device = tensor.device
                if change := self._take(name, tensor):
                    changes.append(change)
        return changes

    def whole_model(self) -> list[Change]:
        """For an engine that holds nothing yet."""
        return [self._whole_tensor(name) for name in self.shapes]

    def _take(self, name: str, new: Tensor) -> Change | None:
        """The work is done where the new tensor is: a GPU compares much faster than it copies."""
        differences, changed_values = None, new.numel()
        if name in self._tensors:
            differences = find_differences(self._tensors[name].to(new.device), new)
            changed_values = int(differences.count_nonzero())
        else:
            self._tensors[name] = torch.empty(new.shape, dtype=new.dtype, device="cpu", pin_memory=new.is_cuda)
        if changed_values == 0:
            return None

        self.revision += 1
        self._tensors[name].copy_(new)
        self._checksums[name] = checksum(new)
        if differences is not None and sparse_size(new, changed_values) < new.nbytes:
            return sparse_change(name, new, differences, self._checksums[name])
        return self._whole_tensor(name)

    def _whole_tensor(self, name: str) -> Change:
        tensor = self._tensors[name]
        return Change(name, tuple(tensor.shape), self._checksums[name], tensor.view(-1))

"""What changed in a tensor, in as few bytes as will do, with a checksum of the result.

At the small learning rates of RL, a step moves few bfloat16 values far enough to change their bits.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from olmo_rl.distributed import buckets
from olmo_rl.distributed.buckets import Bucket

T = TypeVar("T")

BLOCK = 255
"""A position is written as its offset in a block of this many values. Offsets and counts then fit in a byte each."""
_INTEGERS_OF_SIZE = {2: (torch.int16, torch.int32), 4: (torch.int32, torch.int64)}
"""For a float's size: the type of its bits, and a wider one for their sums."""
_CHECKSUM_ELEMENTS = 2**22


@dataclass(frozen=True)
class Change:
    name: str
    shape: tuple[int, ...]
    checksum: int
    """Of the whole tensor after the change."""
    values: Tensor
    """Flat: all of them, or those that changed."""
    positions: Tensor | None = None
    """Bytes: how many values changed in each block, and then each one's offset in its block. None for all."""

    @property
    def size(self) -> int:
        """In bytes."""
        return self.values.nbytes + (0 if self.positions is None else self.positions.nbytes)


def checksum(tensor: Tensor) -> int:
    """A CRC of the sums of each row's bits and of each column's. Unlike a CRC of the bytes, a GPU computes it in place.

    It depends on where each value is, and no change to fewer than four values leaves those sums the same.
    """
    bits_type, sum_type = _INTEGERS_OF_SIZE[tensor.element_size()]
    matrix = tensor.view(bits_type).reshape(-1, tensor.shape[-1])
    sums = []
    for rows in matrix.split(max(1, _CHECKSUM_ELEMENTS // matrix.shape[1])):
        widened = rows.to(sum_type)
        sums += [widened.sum(0, dtype=sum_type), widened.sum(1, dtype=sum_type)]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)


def find_differences(old: Tensor, new: Tensor) -> Tensor:
    """A flat mask. Bits are compared, so that -0 differs from 0, and a NaN not from itself."""
    bits_type, _ = _INTEGERS_OF_SIZE[new.element_size()]
    return (old.view(bits_type) != new.view(bits_type)).flatten()


def sparse_size(tensor: Tensor, changed_values: int) -> int:
    """The bytes of a `Change` that has positions."""
    return changed_values * (tensor.element_size() + 1) + _blocks(tensor.numel())


def sparse_change(name: str, new: Tensor, differences: Tensor, new_checksum: int) -> Change:
    indices = differences.nonzero()[:, 0]
    counts = torch.bincount(indices // BLOCK, minlength=_blocks(new.numel()))
    positions = torch.cat([counts.to(torch.uint8), (indices % BLOCK).to(torch.uint8)])
    return Change(name, tuple(new.shape), new_checksum, new.flatten()[indices].cpu(), positions.cpu())


def apply_changes(
    changes: Iterable[Change], read: Callable[[Bucket], None], write: Callable[[Bucket], None], device: torch.device
) -> list[str]:
    """Changes a model, and returns the names of the tensors that it does not then hold as the learner does.

    `read` fills the tensors of a bucket from the model, and `write` loads them into it.
    """
    wrong = []
    for run in runs(changes, lambda change: math.prod(change.shape), buckets.BUCKET_ELEMENTS):
        tensors = {change.name: torch.zeros(change.shape, dtype=change.values.dtype, device=device) for change in run}
        bucket = list(tensors.items())
        if to_patch := [(change.name, tensors[change.name]) for change in run if change.positions is not None]:
            read(to_patch)
        for change in run:
            tensors[change.name].view(-1)[_indices(change, device)] = change.values.to(device)
        write(bucket)

        # The proof is of what the model itself gives back.
        for tensor in tensors.values():
            tensor.zero_()
        read(bucket)
        wrong += [change.name for change in run if checksum(tensors[change.name]) != change.checksum]
    return wrong


def runs(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Each run ends with the item that takes it to the limit."""
    run: list[T] = []
    total = 0
    for item in items:
        run.append(item)
        total += size_of(item)
        if total >= limit:
            yield run
            run, total = [], 0
    if run:
        yield run


def _blocks(elements: int) -> int:
    return math.ceil(elements / BLOCK)


def _indices(change: Change, device: torch.device) -> Tensor | slice:
    if change.positions is None:
        return slice(None)
    positions = change.positions.to(device).long()
    blocks = _blocks(math.prod(change.shape))
    counts, offsets = positions[:blocks], positions[blocks:]
    return torch.repeat_interleave(counts) * BLOCK + offsets

"""Changes packed for the way: one buffer of bytes, and a list of its contents that travels with the calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_rl.engines.updates.changes import Change, runs

PARCEL_BYTES = 2**27
_ALIGNMENT = 8


class Entry(NamedTuple):
    """A `Change` without its tensors. Plain values, since vLLM's calls to its workers carry no others."""

    name: str
    shape: tuple[int, ...]
    checksum: int
    dtype_name: str
    value_bytes: int
    position_bytes: int


class Parcel(NamedTuple):
    entries: list[Entry]
    buffer: Tensor


def pack(changes: Sequence[Change]) -> Iterator[Parcel]:
    """One parcel exists at a time."""
    for run in runs(changes, lambda change: change.size, PARCEL_BYTES):
        entries, pieces = [], []
        for change in run:
            dtype_name = str(change.values.dtype).removeprefix("torch.")
            value_bytes = change.values.nbytes
            entries.append(
                Entry(change.name, change.shape, change.checksum, dtype_name, value_bytes, change.size - value_bytes)
            )
            pieces.append(change.values.view(torch.uint8))
            if change.positions is not None:
                pieces.append(change.positions)
            pieces.append(torch.zeros(-change.size % _ALIGNMENT, dtype=torch.uint8))
        yield Parcel(entries, torch.cat(pieces))


def unpack(parcel: Parcel) -> list[Change]:
    """Their tensors are views of the buffer."""
    changes, start = [], 0
    for entry in parcel.entries:
        middle = start + entry.value_bytes
        end = middle + entry.position_bytes
        values = parcel.buffer[start:middle].view(getattr(torch, entry.dtype_name))
        positions = parcel.buffer[middle:end] if entry.position_bytes else None
        changes.append(Change(entry.name, tuple(entry.shape), entry.checksum, values, positions))
        start = end + -end % _ALIGNMENT
    return changes

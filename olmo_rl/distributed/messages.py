"""Values between ranks, as JSON followed by raw arrays. Nothing is pickled, so no message can run code.

A message holds None, booleans, numbers, strings and NumPy arrays, in any nesting of lists, tuples, sets and dicts.
A member of a string enum arrives as its string.
"""

import json
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_ALIGNMENT = 8
"""Each array starts at a multiple of this many bytes, so that it can be used where it arrives."""


def encode(value: Any) -> np.ndarray:
    """The message's bytes: the length of the JSON, the JSON, and then each array."""
    arrays: list[np.ndarray] = []
    tree = _to_json(value, arrays)
    header = json.dumps({"value": tree, "arrays": [(array.dtype.str, array.shape) for array in arrays]}).encode()
    pieces = [np.array([len(header)], "<i8"), np.frombuffer(header, np.uint8), *arrays]
    message = np.zeros(sum(_aligned(piece.nbytes) for piece in pieces), np.uint8)
    start = 0
    for piece in pieces:
        message[start : start + piece.nbytes] = piece.ravel().view(np.uint8)
        start += _aligned(piece.nbytes)
    return message


def decode(message: np.ndarray) -> Any:
    """The arrays in the result are views of the message."""
    header_bytes = int(message[:8].view("<i8")[0])
    header = json.loads(message[8 : 8 + header_bytes].tobytes())
    start = 8 + _aligned(header_bytes)
    arrays = []
    for dtype, shape in header["arrays"]:
        arrays.append(np.frombuffer(message.data, dtype, int(np.prod(shape)), start).reshape(shape))
        start += _aligned(arrays[-1].nbytes)
    return _from_json(header["value"], arrays)


def all_gather(value: Any, group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """The value of every rank of the group. `device` is where the group's backend wants its tensors."""
    message = torch.from_numpy(encode(value))
    lengths = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(lengths, torch.tensor([len(message)], device=device), group=group)
    padded = torch.zeros(int(torch.cat(lengths).max()), dtype=torch.uint8, device=device)
    padded[: len(message)] = message
    messages = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(messages, padded, group=group)
    return [decode(message.cpu().numpy()) for message in messages]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _to_json(value: Any, arrays: list[np.ndarray]) -> Any:
    """Whatever JSON lacks becomes an object with one key, its kind. So do dicts, whose keys need not be strings."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        return [_to_json(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _to_json(list(value), arrays)}
    if isinstance(value, set):
        return {"set": _to_json(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [_to_json([key, item], arrays) for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays.append(value)
        return {"array": len(arrays) - 1}
    raise TypeError(f"A {type(value).__name__} cannot be sent between ranks: send its fields as plain values.")


def _from_json(tree: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [_from_json(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "array":
        return arrays[content]
    container = {"tuple": tuple, "set": set, "dict": dict}[kind]
    return container(_from_json(content, arrays))

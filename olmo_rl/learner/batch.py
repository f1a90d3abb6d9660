"""A caller's data, checked and copied into arrays that the learner owns for the length of one call."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch

from olmo_rl.errors import UsageError
from olmo_rl.nn.packing import Targets, target_index
from olmo_rl.types import Datum


@dataclass
class Batch:
    """Sequences to run, as parallel lists: a caller's whole data, or one rank's share of a step."""

    sequences: list[np.ndarray] = field(default_factory=list)
    targets: list[Targets] = field(default_factory=list)
    inputs: list[dict[str, np.ndarray]] = field(default_factory=list)
    """Each sequence's `loss_fn_inputs`, with a value for each of its targets."""
    ids: list[str | None] = field(default_factory=list)
    packs: list[list[int]] | None = None
    """In a rank's share, the members of each of its passes. None if the batch is whole, and yet to be divided."""
    widths: dict[int, int] = field(default_factory=dict)
    """For each sequence whose `target_tokens` has a row for each position: how many targets a row holds."""

    def name(self, index: int) -> str:
        return self.ids[index] or f"#{index}"

    def set_input(self, name: str, values: Mapping[int, np.ndarray]) -> None:
        """Gives each sequence one more of the loss's inputs."""
        for index, per_target in values.items():
            self.inputs[index][name] = per_target

    def fingerprint(self) -> int:
        """Tells whether two ranks hold the same sequences."""
        checksum = 0
        for tokens, targets in zip(self.sequences, self.targets, strict=True):
            checksum = zlib.crc32(np.append(targets, len(tokens)).tobytes(), checksum)
            checksum = zlib.crc32(tokens.tobytes(), checksum)
        return checksum

    def spread(self, index: int, values: np.ndarray) -> torch.Tensor:
        """A sequence's values at its targets, as a tensor in the shape of its `target_tokens`."""
        if index in self.widths:
            rows = torch.from_numpy(values).view(-1, self.widths[index])
            return torch.cat([rows.new_zeros(len(self.sequences[index]) - len(rows), rows.shape[1]), rows])
        spread = np.zeros(len(self.sequences[index]), np.float32)
        spread[target_index(self.targets[index])] = values
        return torch.from_numpy(spread)


def read_batch(data: Sequence[Datum], vocab_size: int, needs: Sequence[str] | None) -> Batch:
    """Reads all inputs, which must include `needs`; with None, only the targets."""
    if not isinstance(data, Sequence):
        raise UsageError(f"The data must be a list of Datum, not {type(data).__name__}.")
    batch = Batch()
    for index, datum in enumerate(data):
        try:
            if not isinstance(datum, Datum) or not isinstance(datum.loss_fn_inputs, Mapping):
                raise UsageError("it must be a Datum whose loss_fn_inputs is a dict")
            tokens = _array("model_input", datum.model_input, vocab_size)
            first = datum.first_target
            if not isinstance(first, Integral) or not 0 <= first < len(tokens):
                raise UsageError(f"first_target is {first!r}, but model_input has positions 0 to {len(tokens) - 1}")
            inputs = {}
            for key in _input_keys(datum, data[0], needs):
                given = datum.loss_fn_inputs[key]
                values = _array(key, given, vocab_size if key == "target_tokens" else None, may_have_rows=True)
                if len(values) != len(tokens):
                    raise UsageError(f"{key} has {len(values)} values, but model_input has {len(tokens)} tokens")
                if key == "target_tokens":  # It is read first.
                    shape = values.shape
                elif values.shape != shape:
                    raise UsageError(f"{key} has the shape {values.shape}, but target_tokens has {shape}")
                inputs[key] = values[first:].ravel()
        except UsageError as error:
            label = f" ('{datum.id}')" if isinstance(datum, Datum) and datum.id else ""
            raise UsageError(f"Datum {index}{label}: {error}.") from None
        batch.sequences.append(tokens)
        if len(shape) == 1:
            batch.targets.append(int(first))
        else:
            batch.widths[index] = shape[1]
            batch.targets.append(np.repeat(np.arange(first, len(tokens)), shape[1]))
        batch.inputs.append(inputs)
        batch.ids.append(datum.id)
    return batch


def _input_keys(datum: Datum, first_datum: Datum, needs: Sequence[str] | None) -> list[str]:
    """The inputs to read. A loss gets them joined over a pack, so all data must have the same."""
    keys = ["target_tokens"]
    if needs is not None:
        keys = list(dict.fromkeys([*keys, *needs, *first_datum.loss_fn_inputs]))
    for key in keys:
        if key not in datum.loss_fn_inputs:
            raise UsageError(f"loss_fn_inputs lacks '{key}'")
    for key in datum.loss_fn_inputs:
        if needs is not None and key not in keys:
            raise UsageError(f"loss_fn_inputs has '{key}', which datum 0 lacks")
    return keys


def _array(key: str, values: Any, vocab_size: int | None, *, may_have_rows: bool = False) -> np.ndarray:
    """A copy: int64 ids if there is a vocabulary, and float32 if not."""
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float32 if values.is_floating_point() else None).numpy()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    dimensions = (1, 2) if may_have_rows else (1,)
    if array.ndim not in dimensions or not array.size or array.dtype.kind not in ("iu" if vocab_size else "iufb"):
        raise UsageError(f"{key} must be a flat, non-empty list of {'integer token ids' if vocab_size else 'numbers'}")
    if vocab_size is None:
        return array.astype(np.float32)
    if len(outside := array[(array < 0) | (array >= vocab_size)]):
        raise UsageError(f"{key} holds {outside[0]}, but the model's token ids run from 0 to {vocab_size - 1}")
    return array.astype(np.int64)

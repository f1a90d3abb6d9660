"""How a step reaches the ranks. Rank 0 packs each update once, and sends each rank its own packs as flat arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.learner.batch import Batch
from olmo_rl.nn.packing import Packing, Targets, target_index
from olmo_rl.train.policy_batch import TrainingSequence


class ShareDealer:
    """Every rank builds one, and calls `deal` together. Ranks that split one model get the same share."""

    def __init__(self, control: ControlGroup, packing: Packing, *, dp_rank: int, model_width: int) -> None:
        self._control, self._packing, self._model_width = control, packing, model_width
        self._dp_rank_of = control.gather(dp_rank)

    def deal(self, sequences: Sequence[TrainingSequence]) -> Batch:
        """This rank's share of one update. Only rank 0's `sequences` are read."""
        plan: list[list[list[int]]] = []
        if self._control.rank == 0:
            model_inputs = [sequence.tokens[:-1] for sequence in sequences]
            plan = self._packing.plan(model_inputs, max(self._dp_rank_of) + 1, self._model_width)
        return _unflatten(self._control.scatter(lambda rank: _flatten(sequences, plan[self._dp_rank_of[rank]])))


def _flatten(sequences: Sequence[TrainingSequence], packs: list[list[int]]) -> dict[str, Any]:
    """About 8 bytes a token: its id, and the sampler's log-prob."""
    members = sorted({index for pack in packs for index in pack})
    place_of = {index: place for place, index in enumerate(members)}
    own = [sequences[index] for index in members]
    return {
        "packs": [[place_of[index] for index in pack] for pack in packs],
        "samples": [sequence.sample for sequence in own],
        "spans": [sequence.spans for sequence in own],
        "weights": [sequence.weight for sequence in own],
        "tokens": _join([sequence.tokens for sequence in own], np.int32),
        "logprobs": _join([sequence.logprobs for sequence in own], np.float32),
        "advantages": _join([sequence.advantages for sequence in own], np.float32),
        "routes": _join_routes(own),
    }


def _join_routes(sequences: list[TrainingSequence]) -> np.ndarray | None:
    """A row of experts for each sampled token, with -1 where its route is unknown. None if all are."""
    width = max((max(map(len, sequence.routes), default=0) for sequence in sequences), default=0)
    if not width:
        return None
    joined = np.full((sum(len(sequence.logprobs) for sequence in sequences), width), -1, np.int16)
    start = 0
    for sequence in sequences:
        known = np.flatnonzero([len(route) for route in sequence.routes])
        joined[start + known] = np.frombuffer(b"".join(sequence.routes), np.uint8).reshape(len(known), width)
        start += len(sequence.logprobs)
    return joined


def _unflatten(flat: dict[str, Any]) -> Batch:
    """The batch's arrays are views of the flat ones, and a value that a sequence's tokens share is stored once."""
    batch = Batch(ids=flat["samples"], packs=flat["packs"])
    per_token = (_split(*flat[name]) for name in ("tokens", "logprobs", "advantages"))
    for spans, weight, tokens, logprobs, advantages in zip(flat["spans"], flat["weights"], *per_token, strict=True):
        targets = _predicting_positions(spans)
        batch.sequences.append(tokens[:-1])
        batch.targets.append(targets)
        batch.inputs.append(
            {
                "target_tokens": tokens[1:][target_index(targets)],
                "logprobs": logprobs,
                "advantages": np.broadcast_to(advantages, len(logprobs)),
                "weights": np.broadcast_to(np.float32(weight), len(logprobs)),
            }
        )
    if flat["routes"] is not None:
        batch.set_input("routes", dict(enumerate(_split(flat["routes"], flat["logprobs"][1]))))
    return batch


def _predicting_positions(spans: list[tuple[int, int]]) -> Targets:
    """A token is predicted from the position before it."""
    if len(spans) == 1:
        return spans[0][0] - 1
    return np.concatenate([np.arange(start - 1, end - 1) for start, end in spans])


def _join(arrays: list[np.ndarray], dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """All the values, and where each array ends."""
    values: np.ndarray = np.concatenate(arrays, dtype=dtype) if arrays else np.zeros(0, dtype)
    return values, np.cumsum([len(array) for array in arrays], dtype=np.int64)


def _split(values: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
    return np.split(values, ends)[:-1]

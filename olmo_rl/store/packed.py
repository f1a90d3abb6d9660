"""Token ids and log-probs in an array. A tuple takes five times the memory, and is pickled number by number."""

from array import array
from collections.abc import Sequence
from typing import Any

from olmo_rl.types import Completion


class Packed(array):
    """An array that compares, slices and adds like the tuple that it stands for. NumPy reads it without a copy."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, array) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return tuple(item) if isinstance(index, slice) else item

    def __add__(self, other: Sequence[Any]) -> Any:  # type: ignore[override]
        return (*self, *other)

    def __radd__(self, other: Sequence[Any]) -> Any:
        return (*other, *self)


def packed(completion: Completion) -> Completion:
    c = completion
    return Completion(
        Packed("i", c.tokens), Packed("d", c.logprobs), Packed("i", c.versions), c.finish, tuple(c.routes)
    )

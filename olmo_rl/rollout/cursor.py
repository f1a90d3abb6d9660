"""Which prompt comes next."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from olmo_rl.types import Group

Order = Callable[[int], Sequence[int] | np.ndarray]
"""From an epoch to its order of prompts."""


class PromptCursor:
    """Walks each epoch's order for ever, passing over retired prompts. Epochs count from 0."""

    def __init__(self, order: Order) -> None:
        self._order_of = order
        self._order = order(0)
        self.epoch = 0
        self.position = 0
        self.retired: set[int] = set()
        self.failure: Exception | None = None
        """Why it gives no more prompts, if a user's prompt sampler has failed."""

    def next(self, step: int = 0) -> tuple[int, int] | None:
        """The epoch and the prompt's index, or None when every prompt is retired."""
        while len(self.retired) < len(self._order):
            if self.position == len(self._order):
                self.epoch, self.position = self.epoch + 1, 0
                self._order = self._order_of(self.epoch)
            index = int(self._order[self.position])
            self.position += 1
            if index not in self.retired:
                return self.epoch, index
        return None

    def note(self, index: int, group: Group, step: int, had_signal: bool) -> None:
        """Hears how a prompt's group was scored, which changes nothing in a fixed order."""

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, "retired": sorted(self.retired)}

    def load(self, state: dict[str, Any]) -> None:
        self.epoch, self.position, self.retired = state["epoch"], state["position"], set(state["retired"])
        self._order = self._order_of(self.epoch)

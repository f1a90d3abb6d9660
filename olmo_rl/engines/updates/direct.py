"""The plain way to publish: the learner gives the whole model to each engine."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from olmo_rl.distributed.buckets import fan_out
from olmo_rl.engines.patience import Patience
from olmo_rl.engines.updates.adapters import unmerged
from olmo_rl.types import Weights


class Publisher(Protocol):
    def publish(
        self, version: int, weights: Weights, engines: Sequence[Any], patience: Patience
    ) -> list[BaseException | None]:
        """`Engine.publish` for several engines, on one pass over the weights. Returns how each failed, if it did."""


class DirectPublisher:
    def __init__(self, dtype: torch.dtype | None = None, *, merges_adapters: bool = True) -> None:
        """Weights travel as `dtype`, or else as they are."""
        self._dtype, self._merges_adapters = dtype, merges_adapters

    def publish(
        self, version: int, weights: Weights, engines: Sequence[Any], patience: Patience
    ) -> list[BaseException | None]:
        if not self._merges_adapters:
            weights = unmerged(weights)
        receivers = [functools.partial(engine.publish, version) for engine in engines]
        return fan_out(weights, receivers, dtype=self._dtype, patience=patience.seconds)

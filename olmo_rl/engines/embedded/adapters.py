"""LoRA adapters inside the embedded engine. The tokens of one pass may each have another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HEAD = "lm_head"


class Factors(NamedTuple):
    """Adds `x @ down.T @ up.T` to some of a projection's outputs."""

    down: Tensor
    up: Tensor
    outputs: slice


@dataclass(eq=False)
class Adapter:
    factors: dict[str, list[Factors]]
    """By projection: `HEAD`, or a layer's number and one of its fused projections, as in `3.qkv`."""


class AdapterMix:
    """Which adapters apply to which tokens of a pass."""

    def __init__(self, shared: Adapter, own: Sequence[Adapter | None], owners: np.ndarray) -> None:
        """`shared` came with the weights, and applies to all. Token i also has the adapter `own[owners[i]]`."""
        self._shared, self._own, self._owners = shared, own, owners
        self.members: list[tuple[Adapter, np.ndarray | None]] = []
        """Each adapter, and whether each token has it, or None if all do."""
        if shared.factors:
            self.members.append((shared, None))
        for adapter in dict.fromkeys(own):
            if adapter is not None:
                has_it = np.array([other is adapter for other in own])[owners]
                self.members.append((adapter, None if has_it.all() else has_it))
        self._indices: dict[Adapter, Tensor] = {}

    def narrowed(self, kept: np.ndarray) -> "AdapterMix":
        """For a pass that goes on with only these tokens."""
        return AdapterMix(self._shared, self._own, self._owners[kept])

    def factors_of(self, projection: str) -> Iterator[tuple[Factors, Tensor | None]]:
        """With the indices of the tokens that they apply to, or None for all."""
        for adapter, has_it in self.members:
            for factors in adapter.factors.get(projection, ()):
                if has_it is not None and adapter not in self._indices:
                    self._indices[adapter] = torch.from_numpy(np.flatnonzero(has_it)).to(factors.up.device)
                yield factors, self._indices.get(adapter)

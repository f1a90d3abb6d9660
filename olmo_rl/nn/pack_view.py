"""A pack as the attention layers need it: rotary tables, and the indices or masks of their kernel."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from olmo_core.nn.rope import RotaryEmbeddingBase
from olmo_core.utils import mark_dynamic
from torch import Tensor

from olmo_rl.nn.packing import Pack

Kernel = Literal["flash_4", "flash_3", "flash_2", "torch", "blocks"]
"""One of the flash-attn packages, torch's own variable-length flash attention, or our blocks of rows."""

BLOCK_ROWS = 64
MASK_CACHE_ROWS = 4096
"""Masks grow with the square of a pack's length, so a longer pack makes them again in each layer."""


class PackView:
    """What the layers of one kind need to know of a pack. No dataclass, or FSDP would cast the rotary tables."""

    def __init__(
        self,
        pack: Pack,
        rope: RotaryEmbeddingBase,
        window: int | None,
        kernel: Kernel,
        device: torch.device,
        own_rows: slice = slice(None),
    ):
        """Under context parallelism, a rank rotates only its `own_rows`, and then attends over all."""
        self.window, self.kernel = window, kernel
        self.positions = pack.positions.to(device)
        keys = [len(path) for _, path in pack.segments]
        tables = rope.get_buffers(max(keys), device)
        assert tables.pos_sin is not None and tables.pos_cos is not None
        self.sin, self.cos = tables.pos_sin[self.positions[own_rows]], tables.pos_cos[self.positions[own_rows]]
        self.key_rows: Tensor | None = None
        """A flash kernel wants each sequence's keys side by side, so a shared row is listed once for each."""
        if kernel == "blocks":
            self.reach = pack.reach.to(device)
            self._blocks = list(self._make_blocks()) if len(self.reach) <= MASK_CACHE_ROWS else None
            return
        queries = [length for length, _ in pack.segments]
        self.max_queries, self.max_keys = max(queries), max(keys)
        self.query_bounds = torch.tensor(np.cumsum([0, *queries]), dtype=torch.int32, device=device)
        self.key_bounds = torch.tensor(np.cumsum([0, *keys]), dtype=torch.int32, device=device)
        if sum(keys) > sum(queries):
            self.key_rows = torch.from_numpy(np.concatenate([path for _, path in pack.segments])).to(device)

    def mark_dynamic(self) -> None:
        """Tells the compiler that the next pack has other lengths, so that it wastes no graph on these."""
        tensors = [self.sin, self.cos]
        if self.kernel != "blocks":
            tensors += [self.query_bounds, self.key_bounds]
        if self.key_rows is not None:
            tensors.append(self.key_rows)
        for tensor in tensors:
            mark_dynamic(tensor, 0, strict=False)

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each block: its rows, the only rows that they can attend to, and the additive mask between the two."""
        return self._make_blocks() if self._blocks is None else iter(self._blocks)

    def _make_blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for start in range(0, len(self.reach), BLOCK_ROWS):
            end = min(start + BLOCK_ROWS, len(self.reach))
            queries = torch.arange(start, end, device=self.reach.device)[:, None]
            reachable = self.reach[:end] > start
            if self.window is not None:
                reachable &= self.positions[:end] > self.positions[start:end].min() - self.window
            keys = reachable.nonzero()[:, 0]
            visible = (keys <= queries) & (queries < self.reach[keys])
            if self.window is not None:
                visible &= self.positions[queries] - self.positions[keys] < self.window
            yield slice(start, end), keys, torch.where(visible, 0.0, -math.inf)[:, None]

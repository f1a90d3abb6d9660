"""Attention over the paged cache, for the tokens of one forward pass. Indices are built once, for all layers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_rl.engines.embedded.cache import PAGE, PagedCache, pages_for

SHORT = 64
"""A prefill that ends within this many tokens costs less as part of a batch of lookups than in a call of its own."""
COMMON_PAGES = 8
"""From this many on, pages that every sequence of a lookup begins with are better read once, by matrix products."""


class _Lookup:
    """Many queries, each with its own pages, which are read where they lie.

    `embedding_bag` computes weighted sums of a table's rows without gathering them. A page's scores are the rows of
    its transposed keys, weighted by the query; the output is the rows of values, weighted by the probabilities.
    """

    def __init__(self, cache: PagedCache, heads: int, tables: np.ndarray, positions: np.ndarray) -> None:
        _, _, key_heads, size, _ = cache.keys.shape
        device = cache.keys.device
        is_common = (tables == tables[0])[:, : positions.min() // PAGE].all(0)
        common = int(np.logical_and.accumulate(is_common).sum())
        common = common if common >= COMMON_PAGES and len(tables) >= 8 else 0
        self.common = torch.from_numpy(tables[0, :common]).to(device) if common else None
        self.pages = int(pages_for(positions.max() + 1)) - common
        self.positions = torch.from_numpy(positions).to(device)[:, None, None]
        self.columns = torch.arange((common + self.pages) * PAGE, device=device)
        self.masks: dict[int | None, Tensor] = {}

        def steps(count: int, step: int = 1) -> Tensor:
            return torch.arange(0, count * step, step, dtype=torch.int32, device=device)

        table = torch.from_numpy(tables[:, common : common + self.pages]).to(device)
        key_head = (steps(heads) // (heads // key_heads))[:, None]
        self.key_rows = (((table[:, None] * key_heads + key_head) * size)[..., None] + steps(size)).flatten()
        self.key_bags = steps(len(table) * heads * self.pages, size)
        # Columns past a sequence's end point at its last token: unwritten memory may hold NaN, and 0 * NaN is NaN.
        seen = torch.minimum(self.columns[common * PAGE :], self.positions[:, 0]) - common * PAGE
        slots = (table.gather(1, seen // PAGE) * PAGE + seen % PAGE).int()
        self.value_rows = (slots[:, None] * key_heads + key_head).flatten()
        self.value_bags = steps(len(table) * heads, self.pages * PAGE)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        count, heads, size = queries.shape
        if window not in self.masks:
            self.masks[window] = _hidden(self.positions, self.columns, window)
        queries = queries * size**-0.5
        weights = queries[:, :, None].expand(-1, -1, self.pages, -1).flatten()
        scores = _weighted_sums(keys, self.key_rows, self.key_bags, weights).view(count, heads, -1)
        if self.common is not None:
            common_keys = keys.index_select(0, self.common).permute(1, 2, 0, 3).flatten(2)
            scores = torch.cat([_by_key_head(queries, common_keys), scores], 2)
        weights = scores.masked_fill_(self.masks[window], -torch.inf).softmax(2)
        own = self.pages * PAGE
        mixed = _weighted_sums(values, self.value_rows, self.value_bags, weights[..., -own:].flatten()).view(count, -1)
        if self.common is not None:
            common_values = values.index_select(0, self.common).flatten(0, 1).transpose(0, 1)
            mixed += _by_key_head(weights[..., :-own], common_values).flatten(1)
        return mixed


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table.flatten(0, -2), bags, mode="sum", per_sample_weights=weights)


def _by_key_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies (sequences, heads, m) by each head's matrix in (key heads, m, n)."""
    grouped = x.unflatten(1, (len(matrices), -1)).transpose(0, 1).flatten(1, 2)
    return torch.bmm(grouped, matrices).unflatten(1, (len(x), -1)).transpose(0, 1).flatten(1, 2)


class _Prefill:
    """Many queries of one sequence, for which it pays to gather its pages for the fused kernel."""

    def __init__(self, cache: PagedCache, table: np.ndarray, positions: np.ndarray) -> None:
        device = cache.keys.device
        self.length = int(positions[-1]) + 1
        self.table = torch.from_numpy(table[: pages_for(self.length)]).to(device)
        self.positions = torch.from_numpy(positions).to(device)[:, None]
        self.masks: dict[int | None, Tensor] = {}

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        if window not in self.masks:
            hidden = _hidden(self.positions, torch.arange(self.length, device=queries.device), window)
            self.masks[window] = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        keys = keys.index_select(0, self.table).permute(0, 3, 1, 2).contiguous()
        values = values.index_select(0, self.table)
        mixed = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys.flatten(0, 1)[: self.length].transpose(0, 1)[None],
            values.flatten(0, 1)[: self.length].transpose(0, 1)[None],
            attn_mask=self.masks[window],
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1).flatten(1)


def _hidden(positions: Tensor, columns: Tensor, window: int | None) -> Tensor:
    distance = positions - columns
    return distance < 0 if window is None else (distance < 0) | (distance >= window)


class Attention:
    """One pass, in which sequence i adds `counts[i]` tokens after its first `starts[i]`. Its pages are `tables[i]`."""

    def __init__(
        self, cache: PagedCache, heads: int, tables: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> None:
        self.cache = cache
        bounds = np.concatenate([[0], counts.cumsum()])
        self.sequences = np.repeat(np.arange(len(counts)), counts)
        """The sequence of each token of the pass."""
        self.positions = np.arange(bounds[-1]) + (starts - bounds[:-1])[self.sequences]
        self.pages = torch.from_numpy(tables[self.sequences, self.positions // PAGE]).to(cache.keys.device).long()
        self.offsets = torch.from_numpy(self.positions % PAGE).to(cache.keys.device)

        # A lookup is padded to its longest sequence, so neighbours share one only if their lengths are alike.
        ends = starts + counts
        is_prefill = (counts > 1) & (ends > SHORT)
        band = np.where(is_prefill, -1 - np.arange(len(counts)), np.log2(np.maximum(ends, SHORT)).astype(int))
        edges = [0, *(np.flatnonzero(np.diff(band)) + 1), len(counts)]
        self.parts: list[tuple[slice, _Lookup | _Prefill]] = []
        for first, stop in zip(edges, edges[1:], strict=False):
            span = slice(bounds[first], bounds[stop])
            if is_prefill[first]:
                self.parts.append((span, _Prefill(cache, tables[first], self.positions[span])))
            else:
                self.parts.append((span, _Lookup(cache, heads, tables[self.sequences[span]], self.positions[span])))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        """Stores the new keys and values, and attends. Inputs are (tokens, heads, head size)."""
        all_keys, all_values = self.cache.keys[layer], self.cache.values[layer]
        all_keys[self.pages, :, :, self.offsets] = keys
        all_values[self.pages, self.offsets] = values
        mixed = [attend(queries[span], all_keys, all_values, window) for span, attend in self.parts]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

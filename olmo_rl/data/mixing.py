"""How many times each row of a source is in an epoch."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from olmo_rl.data.row_file import RowFile
from olmo_rl.data.rows import Row
from olmo_rl.errors import UsageError

MAX_REPEATED_ROWS = 1_000_000
"""Repeating a source may give this many rows, or ten times its own number if that is more."""


def take(rows: Iterable[Row], fraction: float | None, count: int | None, seed: int) -> Iterator[Row]:
    """A seeded choice of rows, in their order. Beyond all of them, rows repeat under ids of their own."""
    if fraction is None and count is None:
        yield from rows
        return
    stored = RowFile(rows)
    wanted = count or max(1, round((fraction or 0) * len(stored)))
    _check_repeats(
        stored[0].source, len(stored), wanted, "Lower its fraction or count: a run takes many epochs anyway."
    )
    for index, copy in _copies(len(stored), wanted, seed):
        row = stored[index]
        yield row._replace(id=f"{row.id}+{copy}") if copy else row


def weighted_rows(names: Sequence[str], sizes: Sequence[int], weights: Sequence[float], seed: int) -> np.ndarray:
    """The shortest epoch that has every row, and gives each source its weight's share: a row and its copy a line.

    Rows are numbered through the sources, one after another.
    """
    rows_per_weight = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    parts, first = [], 0
    for name, size, weight in zip(names, sizes, weights, strict=True):
        if not size:
            raise UsageError(f"{name} has a weight, but all its prompts are too long. Raise max_prompt_tokens.")
        wanted = max(size, round(min(weight * rows_per_weight, 1e18)))
        _check_repeats(name, size, wanted, "Bring the weights nearer, or give the largest source a count.")
        parts.append(np.fromiter(_copies(size, wanted, seed), dtype=(np.int64, 2)) + [first, 0])
        first += size
    return np.concatenate(parts)


def _copies(size: int, wanted: int, seed: int) -> Iterator[tuple[int, int]]:
    """Each row's index and which copy of it that is: whole passes, and then a seeded choice."""
    passes, extra = divmod(wanted, size)
    for copy in range(passes):
        for index in range(size):
            yield index, copy
    for index in np.sort(np.random.default_rng(seed).permutation(size)[:extra]):
        yield int(index), passes


def _check_repeats(name: str, size: int, wanted: int, fix: str) -> None:
    limit = max(MAX_REPEATED_ROWS, 10 * size)
    if wanted > limit:
        raise UsageError(f"The {size:,} rows of {name} would be repeated to {wanted:,}; the limit is {limit:,}. {fix}")

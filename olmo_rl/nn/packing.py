"""Sequences laid end to end, with every common prefix stored once, and dealt to ranks by cost.

Sorted, each sequence shares its longest prefix with the one before it, and adds only the rest. A pack is thus a prefix
tree in depth-first order: a system prompt, a group's question and the equal openings of its replies appear once.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

MAX_REUSE = 16
"""A pack's sequences add up to at most this many token budgets, since flash attention copies keys for each of them."""

Targets = int | np.ndarray
"""The positions of a sequence that predict a target: all from this one on, or exactly these."""


def target_index(targets: Targets) -> slice | np.ndarray:
    return targets if isinstance(targets, np.ndarray) else slice(targets, None)


class Pack:
    """The rows of one forward pass. Row i attends to the rows j with `j <= i < reach[j]`.

    It is no dataclass, because FSDP would search one for tensors to move and cast.
    """

    def __init__(
        self,
        sequences: Sequence[np.ndarray],
        targets: Sequence[Targets],
        *,
        share: bool = True,
        multiple_of: int = 1,
    ):
        paths: list[np.ndarray] = []
        """The row of each token of each sequence."""
        ends = [0]
        for index, sequence in enumerate(sequences):
            shared = shared_length(sequences[index - 1], sequence) if share and index else 0
            ends.append(ends[-1] + len(sequence) - shared)
            own = np.arange(ends[-2], ends[-1])
            paths.append(np.concatenate([paths[-1][:shared], own]) if shared else own)
        target_rows = [path[target_index(where)] for path, where in zip(paths, targets, strict=True)]
        if padding := -ends[-1] % multiple_of:
            sequences = [*sequences, np.zeros(padding, np.int64)]
            paths.append(ends[-1] + np.arange(padding))
            ends.append(ends[-1] + padding)

        tokens, positions, reach = np.empty((3, ends[-1]), np.int64)
        for sequence, path, end in zip(sequences, paths, ends[1:], strict=True):
            tokens[path], positions[path], reach[path] = sequence, np.arange(len(path)), end
        self.tokens = torch.from_numpy(tokens)
        self.positions = torch.from_numpy(positions)
        self.reach = torch.from_numpy(reach)
        self.target_row_array = np.concatenate(target_rows)
        """The row that predicts each target, sequence after sequence. Sequences may share one."""
        self.target_rows = torch.from_numpy(self.target_row_array)
        self.target_counts = [len(rows) for rows in target_rows]
        self.segments = [
            (end - start, path) for start, end, path in zip(ends, ends[1:], paths, strict=False) if end > start
        ]
        """For each run of new rows: its length, and the rows of its whole sequence, which end with the run."""


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Packing:
    """The rules that divide a batch into packs."""

    tokens: int
    """The most rows in a pack. A longer sequence gets a pack of its own."""
    sequences: int | None = None
    """Instead, this many sequences a pack, in the caller's order."""
    share: bool = True

    def plan(self, sequences: Sequence[np.ndarray], ranks: int, width: int) -> list[list[list[int]]]:
        """The indices of the sequences in each pass of each rank. Ranks have as many passes, some of them empty.

        `width` is the model's: it says how attention's cost compares with that of the projections.
        """
        if self.sequences is not None:
            order = list(range(len(sequences)))
            packs = [order[start : start + self.sequences] for start in order[:: self.sequences]]
        else:
            packs = self._balanced(sequences, ranks, width)
        packs += [[] for _ in range(-len(packs) % ranks)]
        return [packs[rank::ranks] for rank in range(ranks)]

    def _balanced(self, sequences: Sequence[np.ndarray], ranks: int, width: int) -> list[list[int]]:
        """Cuts the sorted sequences into the fewest passes, with the costliest pack as cheap as can be."""
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
        lengths = [len(sequences[index]) for index in order]
        shared = [
            shared_length(sequences[order[place - 1]], sequences[index]) if self.share and place else 0
            for place, index in enumerate(order)
        ]

        def cost(length: int) -> int:
            return length + length * length // (12 * width)

        def cut(most: float) -> list[tuple[int, list[int]]]:
            packs: list[tuple[int, list[int]]] = []
            rows = keys = 0
            for index, length, common in zip(order, lengths, shared, strict=True):
                rows, keys = rows + length - common, keys + length
                total = packs[-1][0] + cost(length) - cost(common) if packs else 0
                if packs and total <= most and rows <= self.tokens and keys <= MAX_REUSE * self.tokens:
                    packs[-1][1].append(index)
                    packs[-1] = (total, packs[-1][1])
                else:
                    packs.append((cost(length), [index]))
                    rows = keys = length
            return packs

        packs = cut(np.inf)
        # Even packs also lower one rank's peak memory, in as many passes.
        if len(packs) * ranks > 1:
            slots = len(packs) + -len(packs) % ranks
            caps = range(max(total for total, _ in packs) + 1)
            packs = cut(bisect.bisect_left(caps, True, key=lambda most: len(cut(most)) <= slots))
        # Ranks wait for each other in every pass, so packs of like cost go together.
        return [members for _, members in sorted(packs, key=lambda pack: -pack[0])]

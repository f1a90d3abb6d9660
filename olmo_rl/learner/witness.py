"""The record of what was trained on, taken from the backward pass and not from the plan."""

import numpy as np
import torch
from torch import Tensor

from olmo_rl.learner.batch import Batch
from olmo_rl.learner.sharded import Pass
from olmo_rl.nn.packing import Pack
from olmo_rl.store.checksum import token_checksum
from olmo_rl.types import Visit


class Witness:
    """This rank's visits since the last optimizer step."""

    def __init__(self, rank: int):
        self._rank = rank
        self._visits: list[Visit] = []

    def watch(self, logprobs: Tensor, work: Pass, batch: Batch, held_back: Tensor | None = None) -> None:
        """Records a visit to each sample in the pass, if and whenever the backward pass reaches its log-probs.

        `held_back` marks the tokens that the loss says it clipped or masked.
        """
        # The hook must not refer to the log-probs: that cycle runs through autograd, where nothing collects it.
        zeros = torch.zeros_like(logprobs)
        marks = work.split(zeros if held_back is None else held_back)

        def record(gradient: Tensor | None) -> None:
            # A loss of the entropy alone has no slope in the log-probs.
            masses = work.split(zeros if gradient is None else gradient.abs())
            # Positions and tokens are read back from the tensors that the model was given.
            bounds = np.cumsum(work.pack.target_counts)[:-1]
            target_rows = np.split(work.pack.target_rows.numpy(), bounds)
            target_tokens = np.split(work.inputs["target_tokens"].cpu().numpy(), bounds)
            for index, rows, tokens in zip(work.members, target_rows, target_tokens, strict=False):
                if (sample := batch.ids[index]) is None:
                    continue
                visit = Visit(
                    sample,
                    tokens=len(rows),
                    mass=float(masses[index].sum(dtype=np.float64)),
                    checksum=token_checksum(work.pack.positions.numpy()[rows], tokens),
                    rank=self._rank,
                    context_checksum=_context_checksum(work.pack, rows[-1]),
                    held_back=int(np.count_nonzero(marks[index])),
                )
                self._visits.append(visit)

        logprobs.register_hook(record)

    def take(self) -> list[Visit]:
        """Hands the record over, and starts a new one."""
        visits, self._visits = self._visits, []
        return visits


def _context_checksum(pack: Pack, row: int) -> int:
    """Of all that the row may attend to, by the pack's own mask: a wrongly shared prefix changes it too."""
    visible = np.flatnonzero(pack.reach.numpy()[: row + 1] > row)
    return token_checksum(pack.positions.numpy()[visible], pack.tokens.numpy()[visible])

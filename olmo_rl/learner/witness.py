"""The record of what was trained on, taken from the backward pass and not from the plan."""

import numpy as np
from torch import Tensor

from olmo_rl.learner.batch import Batch
from olmo_rl.learner.sharded import Pass
from olmo_rl.store.checksum import target_checksum
from olmo_rl.types import Visit


class Witness:
    """This rank's visits since the last optimizer step."""

    def __init__(self, rank: int):
        self._rank = rank
        self._visits: list[Visit] = []

    def watch(self, logprobs: Tensor, work: Pass, batch: Batch) -> None:
        """Records a visit to each sample in the pass, if and whenever a gradient reaches its log-probs."""

        def record(gradient: Tensor) -> None:
            # The positions and targets are read back from the tensors that the model was given.
            bounds = np.cumsum(work.pack.target_counts)[:-1]
            positions = np.split(work.pack.positions[work.pack.target_rows].numpy(), bounds)
            targets = np.split(work.inputs["target_tokens"].cpu().numpy(), bounds)
            masses = np.split(gradient.abs().cpu().numpy(), bounds)
            for index, where, ids, mass in zip(work.members, positions, targets, masses, strict=False):
                if (sample := batch.ids[index]) is not None:
                    total = float(mass.sum(dtype=np.float64))
                    self._visits.append(Visit(sample, len(mass), total, target_checksum(where, ids), self._rank))

        logprobs.register_hook(record)

    def take(self) -> list[Visit]:
        """Hands the record over, and starts a new one."""
        visits, self._visits = self._visits, []
        return visits

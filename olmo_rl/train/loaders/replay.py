"""Batches from a run folder instead of engines."""

from pathlib import Path

import torch.distributed as dist

from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.train.loaders.groups import GroupLoader


class ReplayDataLoader(GroupLoader):
    def __init__(self, source: RunFolder, episodes_per_step: int, dp_process_group: dist.ProcessGroup | None) -> None:
        super().__init__(episodes_per_step, dp_process_group)
        self._source = source

    @property
    def total_batches(self) -> int:
        return len(self._source.rollout_steps())

    def earlier_witness(self) -> Path:
        return self._source.witness(self.module.trainer.global_step + 1)

    def next_rollouts(self) -> StepRollouts | None:
        if self.module.control.rank != 0:
            return None
        return read_groups(self._source.rollouts(self.module.trainer.global_step + 1), StepRollouts)

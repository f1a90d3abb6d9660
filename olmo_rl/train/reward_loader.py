"""Batches of preference pairs for the stock Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from olmo_core.config import Config
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from olmo_rl.data.preferences import PreferenceDataset
from olmo_rl.errors import UsageError
from olmo_rl.store.settings import check_settings


@dataclass
class PreferenceDataLoaderConfig(Config):
    """The batches that a reward model trains on."""

    pairs_per_step: int = 16
    """Over all ranks. An epoch's last batch may be smaller."""
    seed: int = 0
    """Decides the order of the pairs in each epoch."""

    def validate(self) -> None:
        if self.pairs_per_step < 1:
            raise UsageError(f"data_loader.pairs_per_step must be at least 1, not {self.pairs_per_step}.")
        if self.seed < 0:
            raise UsageError(f"data_loader.seed must be 0 or more, not {self.seed}.")

    def build(
        self, dataset: PreferenceDataset, *, dp_process_group: dist.ProcessGroup | None = None
    ) -> "PreferenceDataLoader":
        self.validate()
        return PreferenceDataLoader(self, dataset, dp_process_group)


class PreferenceDataLoader(DataLoaderBase):
    """Gives every rank each whole batch, as `{"pairs": [Pair, ...]}`, so a run resumes on any number of ranks."""

    def __init__(
        self, config: PreferenceDataLoaderConfig, dataset: PreferenceDataset, dp_process_group: dist.ProcessGroup | None
    ) -> None:
        super().__init__(
            work_dir=".",
            global_batch_size=config.pairs_per_step,
            dp_world_size=get_world_size(dp_process_group),
            dp_rank=get_rank(dp_process_group),
        )
        self.dataset, self._seed = dataset, config.seed
        self._settings = {
            "dataset": dataset.fingerprint,
            "data_loader.pairs_per_step": config.pairs_per_step,
            "data_loader.seed": config.seed,
        }

    @property
    def total_batches(self) -> int:
        return math.ceil(len(self.dataset.train) / self.global_batch_size)

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        order, size = self.dataset.order(self._seed, self.epoch), self.global_batch_size
        for start in range(self.batches_processed * size, len(order), size):
            yield {"pairs": [self.dataset.train[index] for index in order[start : start + size]]}

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        self._epoch = epoch or (self._epoch or 0) + 1

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings, "epoch": self._epoch, "batches_processed": self.batches_processed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_settings(state_dict["settings"], self._settings)
        self._epoch, self.batches_processed = state_dict["epoch"], state_dict["batches_processed"]

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # The Trainer then skips its dry run.

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return sum(len(pair.chosen) + len(pair.rejected) for pair in batch["pairs"])

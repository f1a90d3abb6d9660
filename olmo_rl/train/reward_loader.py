"""Batches of preference pairs for the stock Trainer."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from olmo_core.config import Config

from olmo_rl.data.preferences import PreferenceDataset
from olmo_rl.errors import UsageError
from olmo_rl.train.loaders.epochs import EpochDataLoader


@dataclass
class PreferenceDataLoaderConfig(Config):
    """The batches that a reward model trains on.

    loader = PreferenceDataLoaderConfig(pairs_per_step=32).build(pairs, dp_process_group=module.dp_process_group)
    """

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


class PreferenceDataLoader(EpochDataLoader):
    """Its batches are `{"pairs": [Pair, ...]}`."""

    dataset: PreferenceDataset

    def __init__(
        self, config: PreferenceDataLoaderConfig, dataset: PreferenceDataset, dp_process_group: dist.ProcessGroup | None
    ) -> None:
        super().__init__("pairs", dataset, dataset.train, config.pairs_per_step, config.seed, dp_process_group)

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return sum(len(pair.chosen) + len(pair.rejected) for pair in batch["pairs"])

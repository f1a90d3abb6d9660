"""Shuffled passes over a list that is in memory, for the stock Trainer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from olmo_rl.store.settings import check_settings


class EpochDataLoader(DataLoaderBase):
    """Gives every rank each whole batch, as `{kind: [item, ...]}`, so a run resumes on any number of ranks."""

    def __init__(
        self,
        kind: str,
        dataset: Any,
        items: Sequence[Any],
        per_step: int,
        seed: int,
        dp_process_group: dist.ProcessGroup | None,
    ) -> None:
        """The dataset has a `fingerprint`, and its `order(seed, epoch)` gives indices into `items`."""
        super().__init__(
            work_dir=".",
            global_batch_size=per_step,
            dp_world_size=get_world_size(dp_process_group),
            dp_rank=get_rank(dp_process_group),
        )
        self.dataset = dataset
        self._kind, self._items, self._seed = kind, items, seed
        self._settings = {
            "dataset": dataset.fingerprint,
            f"data_loader.{kind}_per_step": per_step,
            "data_loader.seed": seed,
        }

    @property
    def total_batches(self) -> int:
        return math.ceil(len(self._items) / self.global_batch_size)

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        order, size = self.dataset.order(self._seed, self.epoch), self.global_batch_size
        for start in range(self.batches_processed * size, len(order), size):
            yield {self._kind: [self._items[index] for index in order[start : start + size]]}

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        self._epoch = epoch or (self._epoch or 0) + 1

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings, "epoch": self._epoch, "batches_processed": self.batches_processed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_settings(state_dict["settings"], self._settings)
        self._epoch, self.batches_processed = state_dict["epoch"], state_dict["batches_processed"]

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # The Trainer then skips its dry run.

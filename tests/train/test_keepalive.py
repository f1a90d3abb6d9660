"""The bookkeeping deadlock, on a stock Trainer with nothing of ours but the keepalive. This test stays for good."""

from pathlib import Path

import pytest
import torch
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import CheckpointerCallback
from olmo_core.train.train_module import TrainModule

from olmo_rl import KeepaliveCallback
from tests.ranks import run_ranks


class EmptyBatches(DataLoaderBase):
    total_batches = None

    def __init__(self, folder):
        super().__init__(work_dir=folder, global_batch_size=2, dp_world_size=get_world_size(), dp_rank=get_rank())

    def _iter_batches(self):
        while True:
            yield {}

    def get_mock_batch(self):
        raise NotImplementedError

    def _nothing(self, *_):
        return None

    reshuffle = load_state_dict = global_num_tokens_in_batch = _nothing

    def state_dict(self):
        return {}


class OnlyRankZeroTrains(TrainModule):
    eval_batch_spec = None

    def train_batch(self, batch, dry_run=False):
        if get_rank() == 0:
            self.record_metric("loss", 1.0, reduce_type=None)
        elif self.trainer.global_step == 2:
            Path(self.trainer.save_folder, "saving").touch()

    def state_dict(self, *, optim=None):
        return {"weight": torch.zeros(1)}

    def _nothing(self, *_):
        return None

    load_state_dict = eval_batch = optim_step = zero_grads = num_flops_per_token = global_num_flops_in_batch = _nothing


def fit(folder, keepalive):
    callbacks = {
        "checkpointer": CheckpointerCallback(save_interval=2, save_async=False, pre_train_checkpoint=False),
    }
    config = TrainerConfig(
        save_folder=str(folder),
        max_duration=Duration.steps(3),
        metrics_collect_interval=1,
        async_bookkeeping=True,
        callbacks=callbacks | ({"keepalive": KeepaliveCallback()} if keepalive else {}),
    )
    trainer = config.build(OnlyRankZeroTrains(), EmptyBatches(folder))
    trainer.fit()
    return trainer.global_step


def test_it_finishes_with_the_keepalive_and_hangs_without(tmp_path):
    assert run_ranks(fit, 2, tmp_path / "with", True) == [3, 3]
    assert (tmp_path / "with" / "step2" / ".metadata.json").exists()
    with pytest.raises(TimeoutError):
        run_ranks(fit, 2, tmp_path / "without", False, timeout=12)
    # It came as far as the save, where rank 0 reduced metrics and rank 1 did not: a hang, not a slow start.
    assert (tmp_path / "without" / "saving").exists()

"""Supervised fine-tuning as an OLMo-core train module and its data loader."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from olmo_core.config import Config

from olmo_rl import metric_names
from olmo_rl.data.sft import Conversation, SftDataset
from olmo_rl.errors import UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.learner.gpu_usage import take_gpu_metrics
from olmo_rl.nn.config import ModelConfig
from olmo_rl.train.base_module import LearnerTrainModule, LearnerTrainModuleConfig
from olmo_rl.train.loaders.epochs import EpochDataLoader
from olmo_rl.types import Datum


@dataclass
class SftDataLoaderConfig(Config):
    """The batches of supervised fine-tuning.

    loader = SftDataLoaderConfig(conversations_per_step=64).build(dataset, dp_process_group=module.dp_process_group)
    """

    conversations_per_step: int = 16
    """Over all ranks. An epoch's last batch may be smaller."""
    seed: int = 0
    """Decides the order of the conversations in each epoch."""

    def validate(self) -> None:
        if self.conversations_per_step < 1:
            raise UsageError(
                f"data_loader.conversations_per_step must be at least 1, not {self.conversations_per_step}."
            )
        if self.seed < 0:
            raise UsageError(f"data_loader.seed must be 0 or more, not {self.seed}.")

    def build(self, dataset: SftDataset, *, dp_process_group: dist.ProcessGroup | None = None) -> "SftDataLoader":
        self.validate()
        return SftDataLoader(self, dataset, dp_process_group)


class SftDataLoader(EpochDataLoader):
    """Its batches are `{"conversations": [Conversation, ...]}`."""

    def __init__(self, config: SftDataLoaderConfig, dataset: SftDataset, dp_process_group: dist.ProcessGroup | None):
        super().__init__(
            "conversations",
            dataset,
            dataset.conversations,
            config.conversations_per_step,
            config.seed,
            dp_process_group,
        )
        self.max_length = dataset.longest

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return sum(len(sequence.tokens) for each in batch["conversations"] for sequence in each.sequences)


@dataclass
class SftTrainModuleConfig(LearnerTrainModuleConfig):
    """Trains the model to write the assistant's turns.

    module = SftTrainModuleConfig(optim=AdamWConfig(lr=2e-5)).build(ModelConfig("pretrain/step10000"))
    """

    def build(self, model: ModelConfig) -> "SftTrainModule":  # type: ignore[override]
        return SftTrainModule(Learner(self, model), self)


class SftTrainModule(LearnerTrainModule):
    """The loss is the cross-entropy, averaged over the assistant's tokens of the whole step. The learner packs them."""

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self.watchdog.mark("training")
        self._started = time.perf_counter()
        self._loss = self.learner.forward_backward(_data(batch["conversations"]), "cross_entropy").loss
        if dry_run:
            self.zero_grads()

    def optim_step(self) -> None:
        result = self.update()
        metrics = self.update_metrics(result)
        if not result.skipped:
            metrics[metric_names.TRAIN_FIGURE.format(FIGURE="loss")] = self._loss
        self.record_metrics(metrics | take_gpu_metrics(self.learner.ranks, time.perf_counter() - self._started))


def _data(conversations: Sequence[Conversation]) -> list[Datum]:
    sequences = [(each.id, sequence) for each in conversations for sequence in each.sequences]
    reply_tokens = sum(end - start for _, sequence in sequences for start, end in sequence.replies)
    data = []
    for number, (row, (tokens, replies)) in enumerate(sequences):
        # Position i predicts token i + 1.
        weights = np.zeros(len(tokens) - 1, np.float32)
        for start, end in replies:
            weights[start - 1 : end - 1] = 1 / reply_tokens
        inputs = {"target_tokens": tokens[1:], "weights": weights}
        data.append(Datum(tokens[:-1], inputs, first_target=replies[0][0] - 1, id=f"{row}.{number}"))
    return data

"""A reward model as an OLMo-core train module."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from olmo_core.train.callbacks import Callback
from torch import Tensor

from olmo_rl import metric_names
from olmo_rl.data.preferences import Pair, PreferenceDataset
from olmo_rl.errors import UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.learner.export import TEMPLATE_FILE, classifier_config
from olmo_rl.learner.gpu_usage import take_gpu_metrics
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.pairwise import pairwise_loss
from olmo_rl.store.files import write_atomically
from olmo_rl.train.base_module import LearnerTrainModule, LearnerTrainModuleConfig
from olmo_rl.train.reward_loader import PreferenceDataLoader
from olmo_rl.types import Datum

_EVAL_PAIRS = 256
"""Held-out pairs are scored this many at a time, so that the watchdog sees a long evaluation move."""


@dataclass
class RewardTrainModuleConfig(LearnerTrainModuleConfig):
    """Trains a scalar head, and the model under it, to score chosen replies above rejected ones.

    module = RewardTrainModuleConfig(centering=0.01).build(ModelConfig("tiny"))
    """

    margin: float = 0.0
    """How far ahead a chosen reply should be. A pair's own `margin` is added to it."""
    centering: float = 0.0
    """The weight of a penalty on `(chosen + rejected)²`, which keeps scores near 0."""
    eval_every: int | None = None
    """Steps between evaluations on the held-out pairs. The last step always has one."""

    def validate(self) -> None:
        super().validate()
        if not math.isfinite(self.margin) or not 0 <= self.centering < math.inf:
            raise UsageError("train_module.margin must be a finite number, and train_module.centering one from 0 up.")
        if self.eval_every is not None and self.eval_every < 1:
            raise UsageError(f"train_module.eval_every must be at least 1, or null, not {self.eval_every}.")

    def build(self, model: ModelConfig) -> "RewardTrainModule":  # type: ignore[override]
        return RewardTrainModule(model, self)


class RewardTrainModule(LearnerTrainModule):
    """Trains on batches of the form `{"pairs": [Pair, ...]}`."""

    def __init__(self, model: ModelConfig, config: RewardTrainModuleConfig) -> None:
        super().__init__(Learner(config, model, scalar_head=True), config)
        self.config = config
        self.metrics: dict[str, float] = {}
        """Those of the last step."""
        self._pad_token = classifier_config(model).pad_token_id
        self._dataset: PreferenceDataset | None = None

    def on_attach(self) -> None:
        super().on_attach()
        if isinstance(loader := self.trainer.data_loader, PreferenceDataLoader):
            self._dataset = loader.dataset
            if loader.dataset.held_out:
                self.trainer.add_callback("olmo_rl_held_out", _HeldOutCallback(self, loader.dataset.held_out))

    def longest_sequence(self) -> int:
        loader = self.trainer.data_loader
        pairs = loader.dataset.train if isinstance(loader, PreferenceDataLoader) else []
        return max((max(len(pair.chosen), len(pair.rejected)) for pair in pairs), default=0)

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self.watchdog.mark("training")
        self._started, pairs = time.perf_counter(), batch["pairs"]
        self.learner.ranks.flops = 0  # An evaluation's are not this step's.
        result = self.learner.forward_backward_custom(self._data(pairs), lambda _, values: self._loss(pairs, values))
        if dry_run:
            self.zero_grads()
        else:
            self.metrics = {
                metric_names.TRAIN_FIGURE.format(FIGURE=name): value for name, value in result.metrics.items()
            }

    def optim_step(self) -> None:
        result = self.update()
        if result.skipped:
            self.metrics = {}
        self.metrics |= self.update_metrics(result)
        self.metrics |= take_gpu_metrics(self.learner.ranks, time.perf_counter() - self._started)
        self.record_metrics(self.metrics)

    def evaluate(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """The training metrics, and the accuracy of the rule that the reply with more tokens wins (half, if equal)."""
        scores = []
        for start in range(0, len(pairs), _EVAL_PAIRS):
            self.watchdog.mark("evaluating")
            scores += [values[-1:].clone() for values in self.learner.forward(self._data(pairs[start:][:_EVAL_PAIRS]))]
        metrics = {name: float(value) for name, value in self._loss(pairs, scores)[1].items()}
        longer = np.sign([len(pair.chosen) - len(pair.rejected) for pair in pairs])
        return metrics | {"longer_wins_accuracy": float(longer.mean() + 1) / 2}

    def _data(self, pairs: Sequence[Pair]) -> list[Datum]:
        """Each chosen side, then its rejected one, up to the token where transformers reads a classifier's score."""
        data = []
        for pair in pairs:
            for side, tokens in (("chosen", pair.chosen), ("rejected", pair.rejected)):
                last = int(np.flatnonzero(np.asarray(tokens) != self._pad_token).max(initial=0))
                data.append(Datum(tokens[: last + 1], {"target_tokens": tokens[: last + 1]}, last, f"{pair.id}.{side}"))
        return data

    def _loss(self, pairs: Sequence[Pair], values: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = torch.stack([scores[-1] for scores in values]).view(-1, 2).unbind(1)
        margins = torch.tensor([self.config.margin + pair.margin for pair in pairs])
        return pairwise_loss(chosen, rejected, margins, self.config.centering)

    def export(self, out: Path) -> None:
        """Writes a folder that `AutoModelForSequenceClassification` loads."""
        template = self._dataset.chat_template if self._dataset is not None else None
        self.learner.export(out, merge=True, chat_template=template)

    def save_state_dict_direct(self, folder: Path, **options: Any) -> None:
        if self._dataset is not None and self.control.rank == 0:
            write_atomically(Path(folder).parent / TEMPLATE_FILE, self._dataset.chat_template.encode())
        super().save_state_dict_direct(folder, **options)  # It checksums what the checkpoint holds by then.


@dataclass
class _HeldOutCallback(Callback):
    priority: ClassVar[int] = 50  # Ahead of the checkpointer: a checkpoint implies its step's evaluation.

    module: RewardTrainModule
    pairs: Sequence[Pair]

    def post_train_batch(self) -> None:
        every = self.module.config.eval_every
        if self.step == self.trainer.max_steps or (every is not None and self.step % every == 0):
            metrics = self.module.evaluate(self.pairs)
            self.module.record_metrics(
                {metric_names.EVAL_FIGURE.format(FIGURE=name): value for name, value in metrics.items()}
            )

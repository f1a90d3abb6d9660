"""The config of a run that trains a reward model."""

from dataclasses import dataclass, field
from typing import Any

from olmo_core.train import Trainer

from olmo_rl.data.preferences import PreferenceDatasetConfig
from olmo_rl.nn.hub import load_hf_config, load_tokenizer
from olmo_rl.run.codec import encode
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.train.reward_loader import PreferenceDataLoaderConfig
from olmo_rl.train.reward_module import RewardTrainModuleConfig
from olmo_rl.train.wandb_callback import WandBRunCallback, check_wandb


@dataclass(kw_only=True)
class RewardModelRunConfig(BaseRunConfig):
    """A run that trains a reward model on preference pairs.

    start_run(RewardModelRunConfig(model=ModelConfig("tiny"), dataset=PreferenceDatasetConfig(["pairs.jsonl"])))
    """

    dataset: PreferenceDatasetConfig
    """The pairs, and the share that is held out."""
    data_loader: PreferenceDataLoaderConfig = field(default_factory=PreferenceDataLoaderConfig)
    """The size and order of the batches."""
    train_module: RewardTrainModuleConfig = field(default_factory=RewardTrainModuleConfig)
    """The loss, the optimizer and the parallelism."""

    def validate(self) -> None:
        super().validate()
        for section in (self.dataset, self.data_loader, self.train_module):
            section.validate()

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"train_module.optim.type": self.train_module.optim.registered_name}

    def build(self) -> Trainer:
        self.validate()
        check_wandb(self.trainer.callbacks)
        load_hf_config(self.model.source)
        dataset = self.dataset.build(load_tokenizer(self.model.source))
        module = self.train_module.build(self.model)
        loader = self.data_loader.build(dataset, dp_process_group=module.dp_process_group)
        trainer = self.trainer.copy().build(module, loader)
        trainer.add_callback("olmo_rl_wandb", WandBRunCallback(encode(self, type(self))))
        return trainer

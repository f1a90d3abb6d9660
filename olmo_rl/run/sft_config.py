"""The config of a run of supervised fine-tuning."""

import logging
from dataclasses import dataclass, field
from typing import Any

from olmo_core.train import Trainer

from olmo_rl.data.sft import SftDatasetConfig
from olmo_rl.nn.hub import context_length, load_hf_config, load_tokenizer
from olmo_rl.run.codec import encode
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.train.sft_module import SftDataLoaderConfig, SftTrainModuleConfig
from olmo_rl.train.wandb_callback import WandBRunCallback, check_wandb

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class SftRunConfig(BaseRunConfig):
    """A run that trains a model to imitate conversations. Its folder is a model for reinforcement learning.

    start_run(SftRunConfig(model=ModelConfig("pretrain"), dataset=SftDatasetConfig(["chats.jsonl"])))
    """

    dataset: SftDatasetConfig
    """The conversations, and how they are rendered."""
    data_loader: SftDataLoaderConfig = field(default_factory=SftDataLoaderConfig)
    """The size and order of the batches."""
    train_module: SftTrainModuleConfig = field(default_factory=SftTrainModuleConfig)
    """The optimizer and the parallelism."""

    def validate(self) -> None:
        super().validate()
        for section in (self.dataset, self.data_loader, self.train_module):
            section.validate()

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"train_module.optim.type": self.train_module.optim.registered_name}

    def build(self) -> Trainer:
        self.validate()
        check_wandb(self.trainer.callbacks)
        context = context_length(load_hf_config(self.model.source))
        dataset = self.dataset.build(load_tokenizer(self.model.source))
        if dataset.longest > context:
            log.warning(
                f"A conversation of {dataset.longest} tokens exceeds the model's context of {context} positions "
                "(max_position_embeddings). To skip such ones, lower dataset.max_tokens."
            )
        module = self.train_module.build(self.model)
        loader = self.data_loader.build(dataset, dp_process_group=module.dp_process_group)
        trainer = self.trainer.copy().build(module, loader)
        trainer.add_callback("olmo_rl_wandb", WandBRunCallback(encode(self, type(self))))
        return trainer

"""An ordinary OLMo-core training script, with olmo-rl's dataset, data loader and train module.

python scripts/train_with_olmo_core.py SAVE_FOLDER
python -m olmo_rl.distributed.torchrun --nproc-per-node 2 scripts/train_with_olmo_core.py SAVE_FOLDER
"""

import os
import sys

import torch
from olmo_core.optim import AdamWConfig, ConstantWithWarmup
from olmo_core.train import Duration, TrainerConfig, prepare_training_environment, teardown_training_environment
from olmo_core.train.callbacks import CheckpointerCallback, ConsoleLoggerCallback

from olmo_rl import (
    ModelConfig,
    PolicyTrainModuleConfig,
    PromptDatasetConfig,
    RewardConfig,
    RolloutDataLoaderConfig,
    load_tokenizer,
)


def main(save_folder: str) -> None:
    model = ModelConfig("tiny")
    dataset_config = PromptDatasetConfig(["olmo_rl.recipes.tasks:digit_requests"], verifier="digits")
    loader_config = RolloutDataLoaderConfig(
        prompts_per_step=4,
        max_tokens=8,
        rewards=RewardConfig(verifiers={"digits": "olmo_rl.recipes.tasks:digit_share"}),
    )
    module_config = PolicyTrainModuleConfig(optim=AdamWConfig(lr=1e-2), scheduler=ConstantWithWarmup(warmup=2))
    trainer_config = (
        TrainerConfig(save_folder=save_folder, max_duration=Duration.steps(20))
        .with_callback("checkpointer", CheckpointerCallback(save_interval=10))
        .with_callback("console_logger", ConsoleLoggerCallback(metrics=["scores", "loss/*"]))
    )

    dataset = dataset_config.build(load_tokenizer(model.name))
    train_module = module_config.build(model)
    data_loader = loader_config.build(dataset, dp_process_group=train_module.dp_process_group)
    trainer_config.build(train_module, data_loader).fit()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    prepare_training_environment(backend=backend if "WORLD_SIZE" in os.environ else None)
    main(sys.argv[1])
    teardown_training_environment()

"""Recipes for models of 30 billion parameters. Their layouts are chosen by `olmo-rl rehearse` for 80 GiB GPUs."""

from olmo_core.train.train_module import TransformerActivationCheckpointingConfig

from olmo_rl.learner.settings import UlyssesConfig
from olmo_rl.recipes import cluster, olmo3
from olmo_rl.run.config import RunConfig
from olmo_rl.run.overrides import override


def olmo3_32b_think() -> RunConfig:
    """The 7B Think stage, with the rate and active sampling of open-instruct's 32B script. Two GPUs share each pack."""
    changes = {
        "model.name": "allenai/Olmo-3-32B-Think-DPO",
        "model.float32_head": True,
        "dataset.sources": ["allenai/Dolci-Think-RL-32B"],
        "data_loader.active_sampling": True,
        "data_loader.engine.count": 16,
        "data_loader.engine.tensor_parallel": 4,
        "train_module.optim.lr": 2e-6,
        "trainer.save_folder": "runs/olmo3-32b-think",
        "launch.learners": [8] * 4,
    }
    config = override(olmo3.think(), changes)
    config.train_module.cp_config = UlyssesConfig(degree=2)
    return config


def qwen3_30b_a3b_math() -> RunConfig:
    """The data and loss of `qwen3-4b-dapo-math` on a mixture of experts, trained through the engines' own routes."""
    changes = {
        "model.name": "Qwen/Qwen3-30B-A3B-Base",
        "model.float32_head": True,
        "model.routing_replay": True,
        "data_loader.prompts_per_step": 32,
        "data_loader.max_tokens": 16384,
        "data_loader.engine.count": 8,
        "data_loader.engine.tensor_parallel": 2,
        "train_module.pack_tokens": 18432,
        "train_module.compile_model": False,
        "trainer.save_folder": "runs/qwen3-30b-a3b-math",
        "trainer.callbacks.checkpointer.max_checkpoints": 3,
        "launch.learners": [8, 8],
    }
    config = override(cluster.qwen3_4b_dapo_math(), changes)
    config.train_module.ac_config = TransformerActivationCheckpointingConfig()
    return config

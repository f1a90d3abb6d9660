"""Recipes for GPUs."""

from olmo_core.distributed.parallel import DataParallelType
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import TransformerActivationCheckpointingConfig as CheckpointingConfig
from olmo_core.train.train_module import TransformerActivationCheckpointingMode as CheckpointingMode
from olmo_core.train.train_module import TransformerDataParallelConfig

from olmo_rl.data.config import PromptDatasetConfig, SourceConfig
from olmo_rl.engines.config import EngineConfig
from olmo_rl.evals.config import EvalConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.run.config import RunConfig, trainer_config
from olmo_rl.run.launch_config import LaunchConfig
from olmo_rl.run.overrides import override
from olmo_rl.train.loaders.rollouts import RolloutDataLoaderConfig
from olmo_rl.train.policy_module import PolicyTrainModuleConfig


def qwen3_4b_dapo_math() -> RunConfig:
    """The values of open-instruct's Qwen3-4B run. They are spelt out, so that no change of a default moves them."""
    config = RunConfig(
        model=ModelConfig("Qwen/Qwen3-4B-Base"),
        dataset=PromptDatasetConfig(
            ["hamishivi/DAPO-Math-17k-Processed_filtered"], max_prompt_tokens=2048, chat_template="chatml_boxed"
        ),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=8,
            samples_per_prompt=16,
            max_tokens=8192,
            temperature=1.0,
            max_staleness=4,
            active_sampling=True,
            seed=1,
            engine=EngineConfig(kind="vllm", count=4, ray=True),
            rewards=RewardConfig(scale=10.0),
        ),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=1e-6, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0),
            max_grad_norm=1.0,
            loss=PolicyLossConfig("dapo", clip_low=0.2, clip_high=0.272, rho_cap=2.0, kl_weight=0.0, average="token"),
            advantages="centered",
            pack_tokens=10240,
            dp_config=TransformerDataParallelConfig(DataParallelType.fsdp),
            ac_config=CheckpointingConfig(CheckpointingMode.budget, activation_memory_budget=0.5),
            compile_model=True,
        ),
        eval=EvalConfig(
            {
                "aime2025": SourceConfig("allenai/aime_2025_openinstruct", split="train"),
                "brumo2025": SourceConfig("allenai/brumo_2025_openinstruct", split="train"),
            },
            every=100,
            samples=32,
            top_p=0.95,
        ),
        trainer=trainer_config("qwen3-4b-dapo-math", steps=1000, save_every=100),
        launch=at_ai2(learners=4),
    )
    return override(
        config, {"trainer.callbacks.checkpointer.max_checkpoints": None, "trainer.callbacks.export.every": 100}
    )


def olmo3_7b_math() -> RunConfig:
    """The same data and loss on four nodes: one of learners and three of engines, since sampling is the slower part."""
    changes = {
        "model.name": "allenai/Olmo-3-1025-7B",
        "dataset.chat_template": "answer_line",
        "data_loader.prompts_per_step": 16,
        "data_loader.max_tokens": 12288,
        "data_loader.retire_pass_rate": 0.9,
        "data_loader.engine.count": 24,
        "data_loader.rewards.mask_truncated": True,
        "train_module.pack_tokens": 14336,
        "trainer.save_folder": "runs/olmo3-7b-math",
        "trainer.max_duration.value": 2000,
        "trainer.callbacks.checkpointer.max_checkpoints": 3,
        "launch.learners": [8],
    }
    return override(qwen3_4b_dapo_math(), changes)


def one_gpu() -> RunConfig:
    """The learner and vLLM take turns on the same GPU."""
    return RunConfig(
        model=ModelConfig("Qwen/Qwen3-0.6B-Base"),
        dataset=PromptDatasetConfig(["gsm8k"], max_prompt_tokens=512, chat_template="chatml_boxed"),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=16, max_tokens=512, engine=EngineConfig(kind="vllm", take_turns=True, gpu_memory=0.3)
        ),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=2e-6, weight_decay=0.0), pack_tokens=4096, ac_config=CheckpointingConfig()
        ),
        eval=EvalConfig({"gsm8k": "gsm8k"}, every=50, temperature=0.0),
        trainer=trainer_config("one-gpu", steps=200),
        launch=at_ai2(learners=1),
    )


def at_ai2(learners: int) -> LaunchConfig:
    """A job on Ai2's H100 clusters. With a minimum runtime it draws on the workspace's allocation."""
    return LaunchConfig(
        clusters=["ai2/jupiter", "ai2/ceres"],
        weka={"oe-adapt-default": "/weka/oe-adapt-default"},
        learners=[learners],
        min_runtime="1h",
    )

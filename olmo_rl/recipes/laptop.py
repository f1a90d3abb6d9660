"""Recipes that need no GPU."""

from olmo_core.optim import AdamWConfig, LinearWithWarmup

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.evals.config import EvalConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.run.config import RunConfig, trainer_config
from olmo_rl.train.loaders.rollouts import RolloutDataLoaderConfig
from olmo_rl.train.policy_module import PolicyTrainModuleConfig

TASKS = "olmo_rl.recipes.tasks"


def tiny() -> RunConfig:
    """A random model of two layers learns to reply in digits."""
    return RunConfig(
        model=ModelConfig("tiny"),
        dataset=PromptDatasetConfig([f"{TASKS}:digit_requests"], verifier="digits"),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=4, max_tokens=8, rewards=RewardConfig(verifiers={"digits": f"{TASKS}:digit_share"})
        ),
        train_module=PolicyTrainModuleConfig(optim=AdamWConfig(lr=1e-2, weight_decay=0.0)),
        trainer=trainer_config("tiny", steps=30, save_every=10),
        threads=1,
    )


def quickstart() -> RunConfig:
    """A reply earns 1 if it ends by itself within 16 tokens, and its last number is the answer."""
    return RunConfig(
        model=ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
        dataset=PromptDatasetConfig([f"{TASKS}:arithmetic_train"], system_prompt="Be brief.", verifier="gsm8k"),
        # At temperature 1 the model soon gives one answer to each sum, right or wrong, and stops learning.
        data_loader=RolloutDataLoaderConfig(max_tokens=16, temperature=1.3, rewards=RewardConfig(truncated_reward=0.0)),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=2e-5, weight_decay=0.0), scheduler=LinearWithWarmup(warmup=0, alpha_f=0.1)
        ),
        eval=EvalConfig({"held_out": f"{TASKS}:arithmetic_held_out"}, samples=2, verifier="gsm8k"),
        trainer=trainer_config("quickstart", steps=30),
    )


def basic() -> RunConfig:
    """Rows keep their own system messages and verifiers, and replies are sampled at temperature 1."""
    return RunConfig(
        model=ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
        dataset=PromptDatasetConfig(["gsm8k"]),
        trainer=trainer_config("basic"),
    )

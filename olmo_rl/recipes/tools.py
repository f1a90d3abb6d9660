"""Recipes in which the model learns to call a tool."""

from olmo_core.optim import AdamWConfig, LinearWithWarmup

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.evals.config import EvalConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.recipes.cluster import qwen3_4b_dapo_math
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.run.config import RunConfig, trainer_config
from olmo_rl.run.overrides import override
from olmo_rl.train.loaders.rollouts import RolloutDataLoaderConfig
from olmo_rl.train.policy_module import PolicyTrainModuleConfig

TASKS = "olmo_rl.recipes.tool_tasks"


def tiny_tools() -> RunConfig:
    """A random model learns to look at a sealed note, and to reply as it says."""
    return RunConfig(
        model=ModelConfig("tiny-agent"),
        dataset=PromptDatasetConfig([f"{TASKS}:sealed_requests"], verifier="passthrough"),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=4,
            max_tokens=160,
            env=f"{TASKS}:Sealed",
            tool_format="tags",
            describe_tools=False,
            max_turns=2,
            max_turn_tokens=8,
        ),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=3e-3, betas=(0.8, 0.95), weight_decay=0.0),
            # Without the KL term, a model that has learned to look does so in every turn, and never tries a reply.
            loss=PolicyLossConfig(kl_weight=0.01),
        ),
        trainer=trainer_config("tiny-tools", steps=120, save_every=60),
        threads=1,
    )


def calculator() -> RunConfig:
    """A reply earns 1 if its last number is the product, which this model can only get from the calculator."""
    return RunConfig(
        model=ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
        dataset=PromptDatasetConfig([f"{TASKS}:products_train"], verifier="gsm8k"),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=4,
            max_tokens=96,
            tools=[f"{TASKS}:calc"],
            tool_format="tags",
            describe_tools=False,  # The prompts have a worked example, which a model this small follows better.
            max_turns=2,
            max_turn_tokens=32,
            rewards=RewardConfig(truncated_reward=0.0),
        ),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=2e-5, weight_decay=0.0), scheduler=LinearWithWarmup(warmup=0, alpha_f=0.1)
        ),
        eval=EvalConfig({"held_out": f"{TASKS}:products_held_out"}, verifier="gsm8k"),
        trainer=trainer_config("calculator", steps=7),
    )


def qwen3_4b_python_math() -> RunConfig:
    """The DAPO math run, from the instruction-tuned model, which already knows its template's way to call a tool."""
    changes = {
        "model.name": "Qwen/Qwen3-4B-Instruct-2507",
        "dataset.chat_template": None,
        "dataset.system_prompt": "Solve the problem, with Python where it helps. Give the final answer in \\boxed{}.",
        "data_loader.tools": ["python"],
        "data_loader.max_turns": 6,
        "data_loader.call_seconds": 10.0,
        "data_loader.max_output_tokens": 512,
        "trainer.save_folder": "runs/qwen3-4b-python-math",
    }
    return override(qwen3_4b_dapo_math(), changes)

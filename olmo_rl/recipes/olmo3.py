"""The RL stages of Olmo 3 7B, with the values of open-instruct's scripts.

Those scripts evaluate on a handful of training rows. These recipes evaluate on benchmarks.
"""

from olmo_core.distributed.parallel import DataParallelType
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import TransformerActivationCheckpointingConfig, TransformerDataParallelConfig

from olmo_rl.data.config import PromptDatasetConfig, SourceConfig
from olmo_rl.engines.config import EngineConfig
from olmo_rl.evals.config import EvalConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.recipes.cluster import at_ai2
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rewards.settings import CodeSettings, JudgeSettings
from olmo_rl.run.config import RunConfig, trainer_config
from olmo_rl.run.launch_config import JudgeServerConfig
from olmo_rl.run.overrides import override
from olmo_rl.train.loaders.rollouts import RolloutDataLoaderConfig
from olmo_rl.train.policy_module import PolicyTrainModuleConfig

BASE_MODEL = "allenai/Olmo-3-1025-7B"
SAMPLES_PER_PROMPT = 8
OPEN_ENDED = 10_000_000
"""The episodes of a run that is stopped by hand."""


def think() -> RunConfig:
    """Long reasoning on all four domains, from the DPO model and in its own template."""
    config = _stage("olmo3-7b-think", "allenai/Dolci-Think-RL-7B", prompts=64, max_tokens=32768, episodes=OPEN_ENDED)
    changes = {
        "model.name": "allenai/Olmo-3-7B-Think-DPO",
        "data_loader.engine.count": 16,
        "data_loader.rewards.code.pass_threshold": 0.99,
        "train_module.pack_tokens": 35840,
        "eval.sets": {"aime2025": "aime2025", "humaneval": "humaneval", "ifeval": "ifeval"},
        "trainer.callbacks.checkpointer.save_interval": 100,
        "trainer.callbacks.export.every": 25,
        "launch.learners": [8, 8],
    }
    return _with_judge(override(config, changes))


def instruct() -> RunConfig:
    """Short replies on all four domains, from the DPO model and in its own template."""
    config = _stage("olmo3-7b-instruct", "allenai/Dolci-Instruct-RL", prompts=64, max_tokens=8192, episodes=1_024_000)
    changes = {
        "model.name": "allenai/Olmo-3-7B-Instruct-DPO",
        "data_loader.stop_strings": ["</answer>"],
        "data_loader.active_sampling": True,
        "data_loader.retire_pass_rate": 0.875,
        "data_loader.engine.count": 56,
        "data_loader.rewards.code.pass_threshold": 0.99,
        "train_module.mini_batches": 4,
        "train_module.pack_tokens": 11264,
        "eval.sets": {"aime2025": "aime2025", "humaneval": "humaneval", "ifeval": "ifeval"},
    }
    return _with_judge(override(config, changes))


def rlzero_math() -> RunConfig:
    name, data = "olmo3-7b-rlzero-math", "allenai/Dolci-RL-Zero-Math-7B"
    changes = {
        "dataset.chat_template": "answer_line",
        "data_loader.active_sampling": True,
        "data_loader.retire_pass_rate": 0.875,
        "data_loader.engine.count": 56,
        "eval.sets": {"aime2024": "aime2024", "aime2025": "aime2025"},
        "eval.every": 25,
        "trainer.callbacks.checkpointer.save_interval": 100,
        "trainer.callbacks.export.every": 100,
        "launch.learners": [8, 8],
    }
    return override(_stage(name, data, prompts=32, max_tokens=16384, episodes=768_000), changes)


def rlzero_code() -> RunConfig:
    """A program earns the share of its tests that it passes."""
    config = _open_ended_rlzero("olmo3-7b-rlzero-code", "allenai/Dolci-RL-Zero-Code-7B", template="code_block")
    return override(config, {"eval.sets": {"humaneval": "humaneval", "mbpp": "mbpp"}})


def rlzero_if() -> RunConfig:
    """As published, the template asks for an `Answer:` line, and the constraints apply to the whole reply."""
    config = _open_ended_rlzero("olmo3-7b-rlzero-if", "allenai/Dolci-RL-Zero-IF-7B", template="answer_line")
    return override(config, {"eval.sets": {"ifeval": "ifeval"}, "trainer.callbacks.checkpointer.save_interval": 200})


def rlzero_general() -> RunConfig:
    """A judge scores every reply."""
    data = SourceConfig("hamishivi/rlvr_general_mix", count=13314)
    config = _open_ended_rlzero("olmo3-7b-rlzero-general", data, template="chatml_think")
    config.eval = EvalConfig()  # No benchmark stands for this domain.
    return _with_judge(override(config, {"data_loader.stop_strings": ["</answer>"]}))


def _open_ended_rlzero(name: str, data: str | SourceConfig, template: str) -> RunConfig:
    changes = {
        "dataset.chat_template": template,
        "data_loader.max_staleness": 4,
        "data_loader.rewards.mask_truncated": True,
        "trainer.callbacks.checkpointer.max_checkpoints": None,
    }
    return override(_stage(name, data, prompts=32, max_tokens=16384, episodes=OPEN_ENDED), changes)


def _stage(name: str, data: str | SourceConfig, *, prompts: int, max_tokens: int, episodes: int) -> RunConfig:
    """What all six share. It is spelt out, so that no change of a default moves it."""
    config = RunConfig(
        model=ModelConfig(BASE_MODEL),
        dataset=PromptDatasetConfig([data], max_prompt_tokens=2048, add_bos=False),
        data_loader=RolloutDataLoaderConfig(
            prompts_per_step=prompts,
            samples_per_prompt=SAMPLES_PER_PROMPT,
            max_tokens=max_tokens,
            temperature=1.0,
            max_staleness=8,
            active_sampling=False,
            seed=1,
            engine=EngineConfig(kind="vllm", count=32, ray=True),
            rewards=RewardConfig(scale=10.0, code=CodeSettings(pass_threshold=0.0, cpu_seconds=1.0)),
        ),
        train_module=PolicyTrainModuleConfig(
            optim=AdamWConfig(lr=1e-6, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0),
            max_grad_norm=1.0,
            loss=PolicyLossConfig("dapo", clip_low=0.2, clip_high=0.272, rho_cap=2.0, kl_weight=0.0, average="token"),
            advantages="centered",
            pack_tokens=2048 + max_tokens,
            dp_config=TransformerDataParallelConfig(DataParallelType.fsdp),
            ac_config=TransformerActivationCheckpointingConfig(),
        ),
        eval=EvalConfig(every=50),
        trainer=trainer_config(name, steps=episodes // (prompts * SAMPLES_PER_PROMPT), save_every=50),
        launch=at_ai2(learners=8),
    )
    return override(config, {"trainer.callbacks.export.every": 50, "trainer.callbacks.checkpointer.max_checkpoints": 3})


def _with_judge(config: RunConfig) -> RunConfig:
    """`launch` serves it on a node of its own."""
    config.data_loader.rewards.judge = JudgeSettings(
        "Qwen/Qwen3-32B", max_tokens=2048, context_tokens=32768, temperature=1.0, timeout=600.0
    )
    config.launch.judge = JudgeServerConfig(gpus=8)
    return config

"""Reinforcement learning for language models, as a plugin to OLMo-core.

The names here are the public API; the modules that define them may move. Each is imported on first use, so that the
command line and the verifier processes start without torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "data.config": ["PromptDatasetConfig", "SourceConfig"],
    "data.preferences": ["PreferenceDatasetConfig"],
    "engines.config": ["EngineConfig"],
    "errors": ["RunError", "UsageError"],
    "evals.config": ["EvalConfig"],
    "learner.config": ["LearnerConfig"],
    "learner.core": ["Learner"],
    "learner.reference": ["ReferenceConfig"],
    "learner.sampler": ["Sampler"],
    "nn.config": ["LoraConfig", "ModelConfig"],
    "nn.hub": ["load_tokenizer"],
    "objectives.policy": ["PolicyLossConfig"],
    "recipes.catalog": ["load_recipe"],
    "rewards.config": ["RewardConfig", "VerifierConfig"],
    "run.config": ["RunConfig"],
    "run.reward_config": ["RewardModelRunConfig"],
    "run.start": ["start_run"],
    "train.eval_callback": ["EvalCallback"],
    "train.export_callback": ["ExportCallback"],
    "train.keepalive": ["KeepaliveCallback"],
    "train.policy_module": ["PolicyTrainModuleConfig"],
    "train.reward_loader": ["PreferenceDataLoaderConfig"],
    "train.reward_module": ["RewardTrainModuleConfig"],
    "train.rollout_config": ["RolloutDataLoaderConfig"],
    "types": ["Datum"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'olmo_rl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"olmo_rl.{_MODULE_OF[name]}"), name)

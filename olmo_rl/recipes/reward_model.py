"""The recipe for a reward model."""

from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration

from olmo_rl.data.preferences import PreferenceDatasetConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.run.config import trainer_config
from olmo_rl.run.reward_config import RewardModelRunConfig
from olmo_rl.train.reward_module import RewardTrainModuleConfig


def reward_model() -> RewardModelRunConfig:
    """One epoch over the pairs. The default ones need a GPU; a laptop manages a thousand short ones from `--data`."""
    return RewardModelRunConfig(
        model=ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
        dataset=PreferenceDatasetConfig(["trl-lib/ultrafeedback_binarized"]),
        train_module=RewardTrainModuleConfig(optim=AdamWConfig(lr=5e-5, weight_decay=0.0), centering=0.01),
        trainer=trainer_config("reward-model").replace(max_duration=Duration.epochs(1)),
    )

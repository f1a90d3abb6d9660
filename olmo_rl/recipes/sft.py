"""The recipe for supervised fine-tuning."""

from olmo_core.optim import AdamWConfig, LinearWithWarmup
from olmo_core.train import Duration

from olmo_rl.data.sft import SftDatasetConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.run.config import trainer_config
from olmo_rl.run.sft_config import SftRunConfig
from olmo_rl.train.sft_module import SftTrainModuleConfig


def sft() -> SftRunConfig:
    """One epoch over the conversations. The default ones need a GPU; a laptop manages short ones from `--data`."""
    return SftRunConfig(
        model=ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
        dataset=SftDatasetConfig(["allenai/tulu-3-sft-personas-instruction-following"]),
        train_module=SftTrainModuleConfig(
            optim=AdamWConfig(lr=1e-4, weight_decay=0.0), scheduler=LinearWithWarmup(warmup_fraction=0.03, alpha_f=0.1)
        ),
        trainer=trainer_config("sft").replace(max_duration=Duration.epochs(1)),
    )

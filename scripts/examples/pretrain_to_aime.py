"""A tiny model's whole life: pre-training with stock OLMo-core, SFT, RL, and AIME. It needs no GPU.

Usage: python pretrain_to_aime.py [FOLDER [AIME_FILE]]

It learns small sums, so it solves no AIME problem. With a real checkpoint and real data, the steps are the same.
"""

import sys
from pathlib import Path

import numpy as np
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import ConfigSaverCallback, GarbageCollectorCallback
from olmo_core.train.train_module import TransformerTrainModuleConfig

from olmo_rl import RewardConfig, load_recipe, load_tokenizer, start_run
from olmo_rl.cli.main import main as olmo_rl

SUMS = [(a, b) for a in range(3) for b in range(3)]


def pretrain(folder: Path, steps: int) -> None:
    """An ordinary OLMo-core script. It takes only the byte-level tokenizer from olmo-rl."""
    tokenizer = load_tokenizer("tiny")
    text = "".join(f"{a} + {b} is {a + b}.{tokenizer.eos_token}" for a, b in SUMS * 60)
    folder.mkdir(parents=True, exist_ok=True)
    np.array(tokenizer.encode(text), np.uint16).tofile(folder / "tokens.npy")

    tokenizer_config = TokenizerConfig(
        len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id, identifier="tiny"
    )
    model_config = TransformerConfig.llama_like(
        d_model=64,
        n_layers=2,
        n_heads=2,
        vocab_size=tokenizer_config.padded_vocab_size(),
        block_name=TransformerBlockType.reordered_norm,
        qk_norm=True,
    )
    dataset_config = NumpyFSLDatasetConfig(
        paths=[str(folder / "tokens.npy")],
        sequence_length=64,
        tokenizer=tokenizer_config,
        work_dir=str(folder / "work"),
    )
    train_module = TransformerTrainModuleConfig(
        rank_microbatch_size=512, max_sequence_length=64, optim=AdamWConfig(lr=1e-2)
    ).build(model_config.build(init_device="meta"))
    data_loader = NumpyDataLoaderConfig(global_batch_size=512, seed=0).build(dataset_config.build())

    saver = ConfigSaverCallback()
    callbacks = {"config": saver, "garbage_collector": GarbageCollectorCallback(enabled=False)}
    trainer_config = TrainerConfig(save_folder=str(folder), max_duration=Duration.steps(steps), callbacks=callbacks)
    trainer = trainer_config.build(train_module, data_loader)
    # olmo-rl reads the model's shape and its tokenizer from this file in each checkpoint.
    saver.config = {"model": model_config.as_config_dict(), "dataset": dataset_config.as_config_dict()}
    trainer.fit()


def fine_tune(model: Path, folder: Path, steps: int) -> None:
    config = load_recipe("sft")
    config.model.name = str(model)
    config.dataset.sources = [{"prompt": f"{a} + {b}?", "completion": f"\\boxed{{{a + b}}}"} for a, b in SUMS]
    config.train_module.optim.lr = 5e-3
    config.trainer = config.trainer.replace(save_folder=str(folder), max_duration=Duration.steps(steps))
    start_run(config)


def reinforce(model: Path, folder: Path, steps: int) -> None:
    config = load_recipe("tiny")
    config.model.name = str(model)
    config.dataset.sources = [{"question": f"{a} + {b}?", "answer": a + b} for a, b in SUMS]
    config.dataset.verifier = "math"
    config.data_loader = config.data_loader.replace(max_tokens=12, active_sampling=False, rewards=RewardConfig())
    config.train_module.optim.lr = 2e-4
    config.trainer = config.trainer.replace(save_folder=str(folder), max_duration=Duration.steps(steps))
    start_run(config)


def main(folder: str = "runs/life", aime: str = "aime2025", steps: tuple[int, int, int] = (20, 80, 10)) -> int:
    root = Path(folder)
    pretrain(root / "pretrain", steps[0])
    fine_tune(root / "pretrain", root / "sft", steps[1])
    reinforce(root / "sft", root / "rl", steps[2])
    return olmo_rl(["eval", str(root / "rl"), "--data", aime, "--out", str(root / "aime")])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:3]))

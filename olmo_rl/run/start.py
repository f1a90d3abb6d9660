"""Running a config in its folder, from the start or from the last checkpoint."""

import contextlib
import shutil
from collections.abc import Callable, Mapping

import torch
from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback

from olmo_rl.errors import UsageError
from olmo_rl.run.codec import encode
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import config_json, read_config
from olmo_rl.run.logs import logging_to
from olmo_rl.run.process import join_ranks, tune_cpu
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.train.rollout_loader import check_settings


def start_run(config: BaseRunConfig, callbacks: Mapping[str, Callback] | None = None) -> Trainer:
    """Trains, or resumes if the save folder holds a checkpoint. Under torchrun, every rank calls it."""
    return fit(config, type(config).build, callbacks or {})


def fit(config: BaseRunConfig, build: Callable[..., Trainer], callbacks: Mapping[str, Callback]) -> Trainer:
    config.validate()
    rank = join_ranks()
    folder = RunFolder(config.trainer.save_folder)
    with contextlib.ExitStack() as stack:
        if rank == 0:
            stack.callback(folder.lock().release)
        earlier = _earlier_config(folder)
        resumes = bool(folder.checkpoint_steps())
        if earlier is not None and resumes:
            check_settings(encode(earlier.fixed_settings()), encode(config.fixed_settings()))
        threads = config.threads or (earlier and resumes and earlier.threads) or torch.get_num_threads()
        config = config.replace(threads=threads)
        tune_cpu(threads)
        folder.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(logging_to(folder.log, rank))

        trainer = build(config)
        if rank == 0:
            if earlier is not None and not resumes and config_json(earlier) != config_json(config):
                shutil.rmtree(folder.path / "eval", ignore_errors=True)  # Step 0 of another config.
            write_atomically(folder.config, config_json(config).encode())
        for name, callback in callbacks.items():
            trainer.add_callback(name, callback)
        trainer.fit()
    return trainer


def _earlier_config(folder: RunFolder) -> BaseRunConfig | None:
    if not folder.config.exists():
        return None
    try:
        return read_config(folder.config)
    except UsageError as error:
        raise UsageError(f"The save folder holds a config.json that this run cannot take over. {error}") from error

"""Running a config in its folder, from the start or from the last checkpoint."""

import contextlib
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from olmo_rl.store.settings import check_settings
from olmo_rl.train.lifecycle.bookkeeping import check_load_path


@dataclass
class _ConfigRecord(Callback):
    """A resumed run replaces `config.json` only when it trains, so the file never has settings that did not."""

    path: Path
    text: str | None

    def write(self) -> None:
        if self.text is not None:
            write_atomically(self.path, self.text.encode())
        self.text = None

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.write()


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
        if config.trainer.load_path is not None:
            check_load_path(config.trainer.load_path, config.trainer.save_folder)
        threads = config.threads or (earlier and resumes and earlier.threads) or torch.get_num_threads()
        config = config.replace(threads=threads)
        tune_cpu(threads)
        folder.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(logging_to(folder.log, rank))

        trainer = build(config)
        if rank == 0:
            record = _ConfigRecord(folder.config, config_json(config))
            trainer.add_callback("olmo_rl_config", record)
            if earlier is None or not resumes:
                if earlier is not None and config_json(earlier) != record.text:
                    shutil.rmtree(folder.evaluation(0, ""), ignore_errors=True)  # That was another config's.
                record.write()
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

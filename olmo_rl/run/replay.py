"""Training again from a run's recorded rollouts."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from olmo_core.distributed.utils import get_rank
from olmo_core.train import Duration, Trainer
from olmo_core.train.callbacks import Callback, WandBCallback

from olmo_rl.errors import UsageError
from olmo_rl.run.config import RunConfig
from olmo_rl.run.config_file import config_data, read_config
from olmo_rl.run.overrides import override
from olmo_rl.run.start import fit
from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.train.loaders.replay import ReplayDataLoader

FORMAT = 1


def replay(
    run: Path, save_folder: Path, changes: Iterable[tuple[str, Any]], callbacks: Mapping[str, Callback]
) -> Trainer:
    source, target = RunFolder.existing(run), RunFolder(save_folder)
    config, steps = read_config(source.config), len(source.rollout_steps())
    if not isinstance(config, RunConfig) or not steps:
        raise UsageError(f"{run} has no recorded rollouts to replay.")
    config = override(config, [*changes, ("trainer.save_folder", str(save_folder)), ("eval.sets", {})])
    config.trainer.callbacks = {k: v for k, v in config.trainer.callbacks.items() if not isinstance(v, WandBCallback)}
    # The duration stays, because the learning-rate schedule depends on it.
    config.trainer.hard_stop = Duration.steps(steps)

    origin = {"format": FORMAT, "source": str(run.resolve()), "config": config_data(config)}
    marker = target.path / "replay.json"
    is_in_use = target.config.exists() or target.metrics.exists()
    if is_in_use and not (marker.exists() and read_json(marker) == origin):
        raise UsageError(f"{save_folder} holds a run or a different replay. Choose another --save-folder.")

    def build(config: RunConfig) -> Trainer:
        if get_rank() == 0:
            write_atomically(marker, json.dumps(origin).encode())
        module = config.train_module.build(config.model)
        episodes = config.data_loader.prompts_per_step * config.data_loader.samples_per_prompt
        return config.trainer.copy().build(module, ReplayDataLoader(source, episodes, module.dp_process_group))

    return fit(config, build, callbacks)

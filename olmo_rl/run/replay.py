"""Training again from a run's recorded rollouts, with each step under the settings that it had."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from olmo_core.distributed.utils import get_rank
from olmo_core.train import Duration, Trainer
from olmo_core.train.callbacks import Callback, WandBCallback

from olmo_rl.errors import UsageError
from olmo_rl.nn.precision import Precision, compute_dtype
from olmo_rl.run.changes import find_changes
from olmo_rl.run.config import RunConfig
from olmo_rl.run.config_file import config_data, whole_config_from_data
from olmo_rl.run.overrides import override
from olmo_rl.run.start import fit
from olmo_rl.run.stored_config import read_run_config, stage_config
from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.formats import Format
from olmo_rl.store.run_record import RunRecord, read_run_record
from olmo_rl.train.loaders.replay import ReplayDataLoader

log = logging.getLogger(__name__)

FORMAT: Format[dict[str, Any]] = Format()
_SHAPES_THE_UPDATE = ("model.", "train_module.", "threads", "trainer.steps_to_skip", "data_loader.max_tokens")
_ONLY_FOR_SAMPLING = ("data_loader.", "dataset.", "eval.")


class _Leg(NamedTuple):
    """Steps that one Trainer can replay."""

    config: RunConfig
    last_step: int


def replay(
    run: Path, save_folder: Path, changes: Iterable[tuple[str, Any]], callbacks: Mapping[str, Callback]
) -> Trainer:
    source, target, changes = RunFolder.existing(run), RunFolder(save_folder), list(changes)
    if not source.config.exists():
        raise UsageError(f"{run} has no config.json, which `olmo-rl train` and `start_run` write and a replay needs.")
    for key, _ in changes:
        if key.startswith(_ONLY_FOR_SAMPLING):
            raise UsageError(f"A replay trains on recorded rollouts and rewards, so {key} has no effect. Remove it.")
    record = read_run_record(source)
    legs = []
    for leg in _plan_legs(source, record):
        config = override(leg.config, [*changes, ("trainer.save_folder", str(save_folder)), ("eval.sets", {})])
        # The duration stays, because the learning-rate schedule depends on it.
        config.trainer.hard_stop = Duration.steps(leg.last_step)
        config.validate()
        legs.append(_Leg(config, leg.last_step))

    marker = target.path / "replay.json"
    if (target.config.exists() or target.metrics.exists()) and not _is_this_replay(marker, run, legs[-1].config):
        raise UsageError(f"{save_folder} holds a run or a different replay. Choose another --save-folder.")
    origin = {"format": FORMAT.version, "source": str(run.resolve()), "config": config_data(legs[-1].config)}

    def build(config: RunConfig) -> Trainer:
        if get_rank() == 0:
            write_atomically(marker, json.dumps(origin).encode())
        module = config.train_module.build(config.model)
        episodes = config.data_loader.prompts_per_step * config.data_loader.samples_per_prompt
        return config.trainer.copy().build(module, ReplayDataLoader(source, episodes, module.dp_process_group))

    done = max(target.checkpoint_steps(), default=0)
    for leg in [leg for leg in legs if leg.last_step > done] or legs[-1:]:
        trainer = fit(leg.config, build, callbacks, inherited=record)
        if trainer.is_canceled or trainer.global_step < leg.last_step:
            break
    return trainer


def _plan_legs(source: RunFolder, record: RunRecord) -> list[_Leg]:
    """One for each stage of the run's history, but stages that differ in nothing that the learner sees are one."""
    latest, steps = read_run_config(source), len(source.rollout_steps())
    if not isinstance(latest, RunConfig) or not steps:
        raise UsageError(f"{source.path} has no recorded rollouts to replay.")
    # Callbacks do not shape the weights, and the run's W&B page is not the replay's.
    callbacks = {name: each for name, each in latest.trainer.callbacks.items() if not isinstance(each, WandBCallback)}
    latest.trainer.callbacks = callbacks
    stages = record.stages_up_to(steps)
    if not stages:
        return [_Leg(latest, steps)]

    ranks = {stage.ranks for stage in stages if stage.ranks is not None}
    if ranks - {int(os.environ.get("WORLD_SIZE", 1))}:
        counts = " and ".join(map(str, sorted(ranks)))
        log.warning(f"The run's learners numbered {counts}. With another number, a replay differs by rounding.")
    legs: list[_Leg] = []
    last_steps = [stage.after_step for stage in stages[1:]] + [steps]
    for stage, last_step in zip(stages, last_steps, strict=True):
        config = stage_config(source, record, stage)
        assert isinstance(config, RunConfig)
        config.trainer.callbacks = callbacks
        # Every stage had the same weights, and only the last knows where they are now.
        config.model = config.model.replace(name=latest.model.name, revision=latest.model.revision)
        precision = cast(Precision | None, stage.precision)
        if precision is not None and config.train_module.dtype() != compute_dtype(precision):
            config.train_module.precision = precision  # `auto` chose otherwise on the run's machine.
        if legs and _trains_alike(legs[-1].config, config):
            legs.pop()
        legs.append(_Leg(config, last_step))
    return legs


def _trains_alike(first: RunConfig, second: RunConfig) -> bool:
    keys: tuple[str, ...] = _SHAPES_THE_UPDATE
    if second.train_module.scheduler is not None:
        keys += ("trainer.max_duration",)
    return not any(key.startswith(keys) for key in find_changes(first, second))


def _is_this_replay(marker: Path, run: Path, config: RunConfig) -> bool:
    if not marker.exists():
        return False
    origin = read_json(marker)
    origin = FORMAT.upgrade(marker, origin.get("format"), origin)
    if origin["source"] != str(run.resolve()):
        return False
    return not find_changes(whole_config_from_data(origin["config"], marker), config)

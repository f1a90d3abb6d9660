"""A run's own config, made to mean the same from any working directory."""

import os
import sys
from pathlib import Path
from typing import TypeVar

from olmo_rl.data.imports import is_import_path
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import read_config_data, whole_config_from_data
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.path_fields import PathKind, map_paths
from olmo_rl.store.run_record import RunRecord, Stage, read_run_record

ConfigT = TypeVar("ConfigT", bound=BaseRunConfig)


def read_run_config(folder: RunFolder) -> BaseRunConfig:
    """What `config.json` says, with absolute paths, and with this folder as its save folder even if it was moved."""
    record = read_run_record(folder)
    directory = record.history[-1].directory if record.history else None
    return stage_config(folder, record, Stage(0, read_config_data(folder.config), directory=directory))


def stage_config(folder: RunFolder, record: RunRecord, stage: Stage) -> BaseRunConfig:
    """The same for one stage of the run's history."""
    directories = []
    if moved_to := _directory_around(folder, stage):
        directories.append(moved_to)
    if stage.directory is not None:
        directories.append(Path(stage.directory))
    directories.append(Path.cwd())
    for import_folder in [*map(str, directories), *record.import_folders]:
        if import_folder not in sys.path:
            sys.path.append(import_folder)
    config = with_absolute_paths(whole_config_from_data(stage.config, folder.config), directories)
    config.trainer.save_folder = str(folder.path)
    return config


def _directory_around(folder: RunFolder, stage: Stage) -> Path | None:
    """Where the run was started, by its folder's place: this follows a project that was moved as a whole."""
    trainer = stage.config.get("trainer")
    named = Path(trainer.get("save_folder", "") if isinstance(trainer, dict) else "").parts
    actual = Path(os.path.abspath(folder.path)).parts
    if named and len(named) < len(actual) and actual[-len(named) :] == named:
        return Path(*actual[: -len(named)])
    return None


def with_absolute_paths(config: ConfigT, directories: list[Path]) -> ConfigT:
    """A copy in which each path starts from the first of the directories that has it. Other names stay."""

    def locate(text: str) -> str:
        for directory in directories:
            path = os.path.abspath(directory / os.path.expanduser(text))
            if text and os.path.exists(path):
                return path
        return text

    def change(kind: PathKind, text: str) -> str:
        if kind in (PathKind.DATA, PathKind.FUNCTION) and is_import_path(text):
            where, _, name = text.rpartition(":")
            return f"{locate(where)}:{name}" if where.endswith(".py") else text
        if kind is PathKind.FUNCTION or (kind is PathKind.MODEL and text.lower() in ("tiny", *TINY_MODELS)):
            return text
        return locate(text)

    config = map_paths(config, change)
    if config.trainer.load_path is not None:
        config.trainer.load_path = locate(str(config.trainer.load_path))
    return config


def own_import_folders() -> list[str]:
    """The entries of `sys.path` that another process with the same Python would not have."""
    installed = (sys.prefix, sys.base_prefix)
    folders = [os.path.abspath(entry) for entry in sys.path]
    return list(dict.fromkeys(folder for folder in folders if not folder.startswith(installed)))

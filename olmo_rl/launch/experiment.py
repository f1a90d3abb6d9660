"""Which launches are the same experiment: the same command resumes one, and no other command does by accident.

The launcher seldom sees Weka, so there are two guards. Changed settings give the default save folder another name,
and the job refuses a folder that holds a run with other settings.
"""

import hashlib
import json
import re
import tempfile
from pathlib import Path

from olmo_core import io

from olmo_rl.errors import UsageError
from olmo_rl.run.changes import Changes, describe_changes, find_changes
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import config_json, read_config
from olmo_rl.run.uploading import explaining_cloud_errors
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import WHOLE_MARK, RunFolder
from olmo_rl.store.mirror import is_url
from olmo_rl.store.path_fields import map_paths

LAUNCH_FILE = "launch.json"
"""In the save folder: the config as it was last launched. The run's own config.json has values that the run chose."""

# Where a run goes and how it is watched. They change nothing that it learns.
_NOT_THE_EXPERIMENT = ("launch", "eval", "trainer.callbacks.wandb")
# In a folder that was asked for by name, a run may also go on for longer, save otherwise, or have other engines.
_MAY_CHANGE = (*_NOT_THE_EXPERIMENT, "trainer.max_duration", "trainer.callbacks", "data_loader.engine", "threads")


def _without(changes: Changes, sections: tuple[str, ...]) -> Changes:
    prefixes = tuple(f"{section}." for section in sections)
    return {key: values for key, values in changes.items() if not f"{key}.".startswith(prefixes)}


def own_save_folder(recipe: BaseRunConfig, config: BaseRunConfig) -> str:
    """The recipe's folder, with a suffix that stands for the settings in which `config` differs from it."""
    folder = config.trainer.save_folder
    changed = {key: new for key, (_, new) in _without(find_changes(recipe, config), _NOT_THE_EXPERIMENT).items()}
    if not changed:
        return folder
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return f"{folder.rstrip('/')}-{digest[:8]}"


def check_continues(config: BaseRunConfig, folder: Path | str) -> None:
    """Refuses a folder in which another experiment has trained. `config` has the job's paths."""
    if config.launch.allow_changes:
        return
    if not is_url(folder):
        if any(step > 0 for step in RunFolder(folder).checkpoint_steps()):
            _refuse_changes(config, RunFolder(folder), folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = RunFolder(temporary)
        with explaining_cloud_errors(str(folder)):
            names = [url.rstrip("/").rpartition("/")[2] for url in io.list_directory(folder)]
            steps = [name for name in names if re.fullmatch(r"step[1-9]\d*", name)]
            has_trained = any(io.file_exists(io.join_path(folder, step, WHOLE_MARK)) for step in steps)
            for name in {LAUNCH_FILE, copy.config.name} & set(names):
                url = io.join_path(folder, name)
                (copy.path / name).write_bytes(io.get_bytes_range(url, 0, io.get_file_size(url)))
        if has_trained:
            _refuse_changes(config, copy, folder)


def _refuse_changes(config: BaseRunConfig, run: RunFolder, folder: Path | str) -> None:
    try:
        found = _changes_since_last_start(config, run)
    except UsageError:
        return  # It names a class that only the job can import, or it is damaged, which the run itself reports.
    if changes := _without(found, _MAY_CHANGE):
        raise UsageError(
            f"{folder} holds a run with other settings:\n{describe_changes(changes)}\nFor a new experiment, give "
            "another --save-folder. To continue that run with these settings, add --launch.allow_changes."
        )


def _changes_since_last_start(config: BaseRunConfig, run: RunFolder) -> Changes:
    if (run.path / LAUNCH_FILE).exists():
        return find_changes(read_config(run.path / LAUNCH_FILE), config)
    # `olmo-rl train` wrote config.json, with paths of its own, and with values in place of what was left open.
    earlier = map_paths(read_config(run.config), lambda _, text: Path(text).name)
    now = map_paths(config, lambda _, text: Path(text).name)
    return {key: [old, new] for key, (old, new) in find_changes(earlier, now).items() if new is not None}


def record_launch(config: BaseRunConfig, folder: Path | str) -> None:
    if not is_url(folder):
        write_atomically(Path(folder, LAUNCH_FILE), config_json(config).encode())
        return
    with tempfile.TemporaryDirectory() as temporary, explaining_cloud_errors(str(folder)):
        record_launch(config, temporary)
        io.upload(Path(temporary, LAUNCH_FILE), str(io.join_path(folder, LAUNCH_FILE)), save_overwrite=True, quiet=True)

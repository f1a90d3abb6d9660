"""The recipe of a job's commands: the config as it was launched."""

import os

from olmo_rl.launch.experiment import check_continues, record_launch
from olmo_rl.launch.node.manifest import Manifest, job_folder
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import read_config_data, whole_config_from_data


def recipe() -> BaseRunConfig:
    file = job_folder() / "config.json"
    config = whole_config_from_data(read_config_data(file), file)
    task, folder = Manifest.read().task, os.environ["OLMO_RL_SAVE_FOLDER"]
    if task != "eval":
        check_continues(config, folder)
    if task == "train" and os.environ.get("RANK", "0") == "0":
        record_launch(config, folder)
    return config

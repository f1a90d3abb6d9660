"""Where a job keeps things. Only Weka and a bucket outlast a job's container, and its nodes meet only on Weka."""

import os
from pathlib import Path

from olmo_rl.run.config import BaseRunConfig
from olmo_rl.store.mirror import is_url

RESULTS = "/results"
"""Beaker keeps this folder when a job ends, but starts each job with an empty one."""
UNKNOWN_USER = "YOUR-BEAKER-NAME"
"""Stands in a dry run for the one thing that only Beaker can tell."""


def on_mount(path: str, config: BaseRunConfig) -> bool:
    return any(Path(os.path.normpath(path)).is_relative_to(mount) for mount in config.launch.weka.values())


def user_folder(config: BaseRunConfig, user: str = UNKNOWN_USER) -> str | None:
    """The user's own folder on the first Weka mount, if there is one."""
    for mount in config.launch.weka.values():
        return os.path.normpath(f"{mount}/olmo-rl/{user}")
    return None


def save_folder(config: BaseRunConfig, user: str = UNKNOWN_USER) -> str:
    """A relative one goes in the user's own folder, or else among the job's results."""
    if is_url(config.trainer.save_folder):
        return config.trainer.save_folder
    base = user_folder(config, user) or RESULTS
    return os.path.normpath(os.path.join(base, os.path.expanduser(config.trainer.save_folder)))


def outlasts_the_job(config: BaseRunConfig) -> bool:
    """Whether another job could resume from its save folder."""
    return is_url(config.trainer.save_folder) or on_mount(save_folder(config), config)


def resumes_after_preemption(config: BaseRunConfig) -> bool:
    launch = config.launch
    if launch.auto_resume is not None:
        return launch.auto_resume
    return launch.preemptible or outlasts_the_job(config)

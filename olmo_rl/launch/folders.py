"""Where a job keeps things. Only Weka outlasts a job's container, and only there do its nodes meet."""

import os
from pathlib import Path

from olmo_rl.run.config import BaseRunConfig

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
    base = user_folder(config, user) or RESULTS
    return os.path.normpath(os.path.join(base, os.path.expanduser(config.trainer.save_folder)))


def resumes_after_preemption(config: BaseRunConfig) -> bool:
    launch = config.launch
    if launch.auto_resume is not None:
        return launch.auto_resume
    return launch.preemptible or on_mount(save_folder(config), config)

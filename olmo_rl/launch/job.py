"""A run as a Beaker experiment. The spec is a pure function of the config and the user's name, so a dry run needs no
token, and prints the very spec that `submit` sends."""

import hashlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

from beaker import BeakerExperimentSpec, BeakerRetrySpec, BeakerTaskResources, BeakerTaskSpec
from olmo_core.launch.beaker import (
    BeakerEnvSecret,
    BeakerEnvVar,
    BeakerLaunchConfig,
    BeakerWekaBucket,
    OLMoCoreBeakerImage,
)

from olmo_rl import __version__
from olmo_rl.errors import UsageError
from olmo_rl.launch.bundle import Bundle, uses_wandb, validate
from olmo_rl.launch.folders import on_mount
from olmo_rl.launch.layout import plan_layout
from olmo_rl.run.config import BaseRunConfig

MOUNT = "/olmo-rl"
ARCHIVE = "job.tar.gz"
UNKNOWN_USER = "YOUR-BEAKER-NAME"
"""Stands in a dry run for the one thing that only Beaker can tell."""

_START = """set -e
cd "$(mktemp -d)"
tar -xzf "$1"
python -m pip install --quiet --disable-pip-version-check -r requirements.txt -c constraints.txt
export PYTHONPATH="$PWD/lib${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
cd work
exec python -m olmo_rl.launch.node "$2"
"""


class Job:
    """Checks all that can be checked without Beaker. `recipe` is the file that the config came from, if any."""

    def __init__(self, config: BaseRunConfig, recipe: Path | None = None) -> None:
        validate(config)
        launch = config.launch
        self.config, self.layout = config, plan_layout(config)
        self.bundle = Bundle(config, self.layout, recipe)
        self.archive = self.bundle.archive()
        self.dataset = f"olmo-rl-{__version__}-{hashlib.sha256(self.archive).hexdigest()[:16]}"
        """The name of the Beaker dataset that holds the archive."""
        folder_name = re.sub(r"[^\w.]+", "-", Path(config.trainer.save_folder).name, flags=re.ASCII).strip("-")
        self.beaker = BeakerLaunchConfig(
            name=launch.name or folder_name or "olmo-rl",
            description=f"olmo-rl {__version__}: {config.model.name}",
            cmd=["bash", "-c", _START, "olmo-rl"],
            torchrun=False,  # It would take every GPU of a node.
            git=None,
            workspace=launch.workspace,
            clusters=launch.clusters,
            budget=launch.budget,
            priority=launch.priority,
            preemptible=launch.preemptible,
            retries=launch.retries,
            beaker_image=launch.image or OLMoCoreBeakerImage.stable_cu130.value,  # vLLM's wheel is for CUDA 13.
            num_nodes=self.layout.nodes,
            num_gpus=self.layout.gpus,
            shared_filesystem=True,
            env_vars=[BeakerEnvVar(*pair) for pair in launch.env.items()],
            env_secrets=[BeakerEnvSecret(*pair) for pair in launch.secrets.items()],
            weka_buckets=[BeakerWekaBucket(*pair) for pair in launch.weka.items()],
        )
        self._check_save_folder()
        if (path := config.trainer.load_path) and "://" not in path and not on_mount(path, config):
            raise UsageError(f"The job will not find trainer.load_path, {path}. Put it on a mount of launch.weka.")
        offline = launch.env.get("WANDB_MODE") in ("offline", "disabled")
        if uses_wandb(config) and not offline and "WANDB_API_KEY" not in launch.secrets:
            raise UsageError("W&B is on, but the job has no key. Give --launch.secrets.WANDB_API_KEY=SECRET_NAME.")

    def save_folder(self, user: str = UNKNOWN_USER) -> str:
        """A relative one goes in the user's own folder on the first Weka mount, or else among the job's results."""
        mounts = list(self.config.launch.weka.values())
        base = f"{mounts[0]}/olmo-rl/{user}" if mounts else self.beaker.result_dir
        folder = os.path.expanduser(self.config.trainer.save_folder)
        return os.path.normpath(os.path.join(base, folder))

    def _check_save_folder(self) -> None:
        folder = self.save_folder()
        problems = {
            "a preempted job would start again from step 0": self.beaker.preemptible,
            "a retried job would start again from step 0": self.beaker.retries,
            "the nodes would not share it": self.layout.nodes > 1,
            "it would be lost when the job ends": not Path(folder).is_relative_to(self.beaker.result_dir),
        }
        if not on_mount(folder, self.config) and (found := [text for text, holds in problems.items() if holds]):
            raise UsageError(
                f"The save folder {folder} is not on a Weka mount, so {found[0]}. Give"
                " --launch.weka.BUCKET=/weka/BUCKET and a --save-folder that is relative or lies below it. A job on"
                f" one node with --launch.preemptible=false and no retries may save in {self.beaker.result_dir}."
            )

    def spec(self, user: str = UNKNOWN_USER) -> BeakerExperimentSpec:
        config = self.beaker
        together: dict[str, Any] = {
            "replicas": config.num_nodes,
            "leader_selection": True,
            "host_networking": True,
            "propagate_failure": True,
            "propagate_preemption": True,
            "synchronized_start_timeout": "90m",
        }
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # OLMo-core sends `preemptible` too.
            task = BeakerTaskSpec.new(
                config.task_name,
                cluster=config.clusters,
                beaker_image=config.beaker_image,
                result_path=config.result_dir,
                priority=config.priority,
                preemptible=config.preemptible,
                command=config.cmd,
                arguments=[f"{MOUNT}/{ARCHIVE}", self.save_folder(user)],
                resources=BeakerTaskResources(gpu_count=config.num_gpus, shared_memory=config.shared_memory),
                **(together if config.num_nodes > 1 else {}),
            ).with_dataset(MOUNT, beaker=f"{user}/{self.dataset}")
        for bucket in config.weka_buckets:
            task = task.with_dataset(bucket.mount, weka=bucket.bucket)
        for name, value in config.default_env_vars:
            if name != "FORCE_COLOR":  # The log would be taken for a terminal, and get every redraw of the live view.
                task = task.with_env_var(name, str(value))
        for variable in config.env_vars:
            task = task.with_env_var(variable.name, variable.value)
        for secret in config.env_secrets:
            task = task.with_env_var(secret.name, secret=secret.secret)
        retry = BeakerRetrySpec(allowed_task_retries=config.retries) if config.retries else None
        return BeakerExperimentSpec(description=config.description, budget=config.budget, tasks=[task], retry=retry)

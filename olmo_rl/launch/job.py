"""A run as a Beaker experiment.

The spec follows from the config, the user's name and the secrets that the workspace has. So a dry run needs no token,
and prints the spec that `submit` sends but for those two.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from beaker import BeakerExperimentSpec, BeakerRetrySpec, BeakerTaskResources, BeakerTaskSpec
from olmo_core.launch.beaker import BeakerLaunchConfig, OLMoCoreBeakerImage

from olmo_rl import __version__
from olmo_rl.errors import UsageError
from olmo_rl.launch import folders
from olmo_rl.launch.bundle import Bundle
from olmo_rl.launch.checks import offline_checks
from olmo_rl.launch.commands import evaluation_plan, judge_server
from olmo_rl.launch.layout import engine_of, plan_evaluation, plan_layout
from olmo_rl.launch.node.manifest import Manifest, Task
from olmo_rl.launch.packages import job_packages
from olmo_rl.launch.stacks import choose_stack
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.run.launch_config import parse_duration
from olmo_rl.store.mirror import is_url

MOUNT = "/olmo-rl"
ARCHIVE = "job.tar.gz"
DOCTOR_TIMEOUT = "1h"
"""Nearly all of it is for a first job's installing and downloading."""

_START = """set -e
cd "$(mktemp -d)"
tar -xzf "$1"
export OLMO_RL_JOB="$PWD" PYTHONSAFEPATH=1
python lib/olmo_rl/launch/node/driver.py
environment=$(python lib/olmo_rl/launch/node/environment.py)
export PATH="$environment/bin:$PATH" PYTHONPATH="$PWD/lib${PYTHONPATH:+:$PYTHONPATH}"
exec python -m olmo_rl.launch.node "$2"
"""


class Job:
    """Checks all that can be checked without Beaker. `recipe` is the file that the config came from, if any."""

    def __init__(self, config: BaseRunConfig, recipe: Path | None = None, task: Task = "train") -> None:
        self.checks = offline_checks(config, recipe)
        for check in self.checks:
            if check.status == "failed":
                raise UsageError(check.detail)
        if task == "eval" and is_url(config.trainer.save_folder):
            raise UsageError("launch --eval reads a run on Weka. Download this one's hf/, and use `olmo-rl eval`.")
        self.config, self.task = config, task
        self.layout = plan_evaluation(config) if task == "eval" else plan_layout(config)
        self.stack = choose_stack(config.launch)
        self.image = config.launch.image or OLMoCoreBeakerImage[self.stack.image].value
        self.description = config.launch.description or f"olmo-rl {__version__}: {config.model.name}"

        folder_name = re.sub(r"[^\w.]+", "-", Path(config.trainer.save_folder).name, flags=re.ASCII).strip("-")
        suffix = "" if task == "train" else f"-{task}"
        self.name = config.launch.name or f"{folder_name or 'olmo-rl'}{suffix}"

        self.bundle = Bundle(config, self.layout, recipe)
        self.archive = self.bundle.archive(self._instructions())
        self.dataset = f"olmo-rl-{__version__}-{hashlib.sha256(self.archive).hexdigest()[:16]}"
        """The name of the Beaker dataset that holds the archive."""

    def _instructions(self) -> dict[str, bytes]:
        """The files that tell the nodes what to install and run."""
        config, layout, duration = self.bundle.config, self.layout, self.config.trainer.max_duration
        manifest = Manifest(
            task=self.task,
            learners=layout.learners,
            gpus=layout.gpus,
            cuda=self.stack.cuda,
            ray=layout.ray,
            engine_shares_gpu=_vllm_shares_a_gpu(config, layout.engine_gpus),
            judge=None if self.task == "eval" else judge_server(config),
            steps=duration.value if duration.unit == "steps" else None,
            description=self.description,
            image=self.image,
            torch_backend=None if self.stack.on_pypi else self.stack.name,
            files_digest=self.bundle.files_digest(),
        )
        packages = job_packages(config, layout, self.stack)
        files = {
            "job.json": manifest.to_json(),
            "requirements.txt": "\n".join(packages.requirements).encode(),
            "constraints.txt": "\n".join(packages.constraints).encode(),
        }
        if self.task == "eval":
            assert isinstance(config, RunConfig)
            files["evaluations.json"] = json.dumps(evaluation_plan(config), indent=2).encode()
        return files

    def save_folder(self, user: str = folders.UNKNOWN_USER) -> str:
        return folders.save_folder(self.config, user)

    def spec(self, user: str = folders.UNKNOWN_USER, secrets: Mapping[str, str] | None = None) -> BeakerExperimentSpec:
        """`secrets` are those that were found in the workspace, besides the config's own."""
        launch, layout = self.config.launch, self.layout
        timeout = launch.timeout or (DOCTOR_TIMEOUT if self.task == "doctor" else None)
        task = BeakerTaskSpec.new(
            self.task,
            constraints={"hostname": launch.hostnames} if launch.hostnames else {"cluster": launch.clusters},
            beaker_image=self.image,
            result_path=folders.RESULTS,
            priority=launch.priority,
            min_runtime=launch.protected_time() or None,
            auto_resume=folders.resumes_after_preemption(self.config),
            timeout=timeout and parse_duration(timeout, "timeout"),
            command=["bash", "-c", _START, "olmo-rl"],
            arguments=[f"{MOUNT}/{ARCHIVE}", self.save_folder(user)],
            resources=BeakerTaskResources(gpu_count=layout.gpus, shared_memory=launch.shared_memory),
            **self._replica_settings(),
        )
        task = task.with_dataset(MOUNT, beaker=f"{user}/{self.dataset}")
        for bucket, mount in launch.weka.items():
            task = task.with_dataset(mount, weka=bucket)
        for name, value in self._variables(user).items():
            task = task.with_env_var(name, value)
        for name, secret in {**(secrets or {}), **launch.secrets}.items():
            task = task.with_env_var(name, secret=secret)
        retry = BeakerRetrySpec(allowed_task_retries=launch.retries) if launch.retries else None
        return BeakerExperimentSpec(description=self.description, budget=launch.budget, tasks=[task], retry=retry)

    def _replica_settings(self) -> dict[str, Any]:
        if self.layout.nodes == 1:
            return {}
        return {
            "replicas": self.layout.nodes,
            "leader_selection": True,
            "host_networking": True,
            "propagate_failure": True,
            "propagate_preemption": True,
            "synchronized_start_timeout": "90m",
        }

    def _variables(self, user: str) -> dict[str, str]:
        """OLMo-core's defaults, then ours, then the user's."""
        upstream = BeakerLaunchConfig(
            name=self.name, cmd=[], git=None, num_nodes=self.layout.nodes, shared_filesystem=True
        )
        variables = {name: str(value) for name, value in upstream.default_env_vars}
        del variables["FORCE_COLOR"]  # The log would be taken for a terminal, and get every redraw of the live view.
        if is_url(self.config.trainer.save_folder):
            del variables["S3_PROFILE"]  # Nothing writes that profile, and with it boto ignores keys in variables.
        variables["NCCL_DEBUG"] = "WARN"  # Each engine has a communicator, and at INFO they flood the log.
        if (home := folders.user_folder(self.config, user)) is not None:
            variables["HF_HOME"] = f"{home}/huggingface"
            variables["OLMO_RL_ENVIRONMENTS"] = f"{home}/environments"
        return variables | self.config.launch.env


def _vllm_shares_a_gpu(config: BaseRunConfig, engine_gpus: int) -> bool:
    engine = engine_of(config)
    return engine is not None and engine.kind == "vllm" and engine_gpus == 0

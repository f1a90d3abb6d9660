"""Where a run goes on Beaker. Only `olmo-rl launch` reads it."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from olmo_core.config import Config

from olmo_rl.errors import UsageError

_NAME = r"\w[\w.-]*"
_SECRET_VARIABLE = r"(.*_)?(TOKEN|API_KEY|ACCESS_KEY|SECRET|SECRET_KEY|PASSWORD|WEBHOOK_URL)"
_SECRET_VALUE = r"hf_[A-Za-z0-9]{30,}|[0-9a-f]{40}|wandb_v1_\w{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,}"
_DURATION_PART = r"(\d{1,6}(?:\.\d+)?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:utes?)?|ec(?:onds?)?)? ?"
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

NOT_PREEMPTIBLE_RUNTIME = timedelta(hours=8)
"""What Beaker's former `preemptible=false` stands for."""


def parse_duration(text: str, key: str) -> timedelta:
    """Reads such texts as "90m", "1h30m" and "2 days"."""
    if text != "0" and not re.fullmatch(f"(?:{_DURATION_PART})+", text.lower()):
        raise UsageError(f"launch.{key} must be a length of time with its unit, such as 90m, 8h or 2d, not '{text}'.")
    parts = re.findall(_DURATION_PART, text.lower())
    return timedelta(seconds=sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts))


@dataclass
class JudgeServerConfig(Config):
    """A vLLM server of `data_loader.rewards.judge.model`, on the last GPUs of the job's last node."""

    gpus: int = 1
    """How many GPUs its model is divided over."""
    vllm_args: dict[str, Any] = field(default_factory=dict)
    """More options of `vllm serve`, by their Python names."""


@dataclass
class LaunchConfig(Config):
    """The Beaker job. Learners take the first GPUs of the first nodes, and engines the rest."""

    name: str | None = None
    """The experiment's name, which gets a suffix if it is taken. By default, the save folder's."""
    workspace: str | None = None
    """By default, the one in your Beaker config."""
    clusters: list[str] = field(default_factory=lambda: ["ai2/jupiter"])
    """The clusters that may run it."""
    budget: str | None = None
    """By default, the workspace's."""
    priority: Literal["low", "normal", "high", "urgent"] = "normal"
    """Its place in the queue."""
    preemptible: bool = True
    """`false` is Beaker's former way to ask for a `min_runtime` of 8 hours."""
    retries: int = 0
    """How often Beaker starts it again after a failure."""
    image: str | None = None
    """A Beaker image with Python 3.11 or later and pip. By default, OLMo-core's stable one for the CUDA stack."""
    packages: list[str] = field(default_factory=list)
    """More pip requirements, such as those of your verifier."""
    env: dict[str, str] = field(default_factory=dict)
    """Environment variables. All who can see the job can read them."""
    secrets: dict[str, str] = field(default_factory=dict)
    """More environment variables, each with the name of the workspace's secret that holds its value."""
    weka: dict[str, str] = field(default_factory=dict)
    """Weka buckets, each with the path at which it is mounted."""
    learners: list[int] = field(default_factory=lambda: [1])
    """The number of learners on each node that has any."""
    nodes: int | None = None
    """By default, as many as the learners and engines need."""
    gpus: int | None = None
    """GPUs on each node; 0 runs on CPUs. By default, as many as are needed, up to 8."""
    gpu_gib: float = 80.0
    """The memory of one GPU, with which the estimate is compared."""
    cuda: Literal[12, 13] | None = None
    """The CUDA version of the job's image and packages. By default, the one that the clusters' drivers take."""
    min_runtime: str | None = None
    """How long the job runs, such as `1h`, before it may be preempted. With none, it gets only idle GPUs."""
    auto_resume: bool | None = None
    """Beaker restarts it after preemption. By default, on if it is `preemptible` or saves on Weka or at a URL."""
    timeout: str | None = None
    """Beaker stops the job after this long, such as `48h`."""
    description: str | None = None
    """Shown on Beaker's page, after the progress. By default, the model's name."""
    shared_memory: str = "10GiB"
    """The size of /dev/shm on each node."""
    hostnames: list[str] = field(default_factory=list)
    """The only nodes that may run it. They take the place of `clusters`."""
    allow_changes: bool = False
    """Continue the run in the save folder even if it was launched with other settings."""
    judge: JudgeServerConfig | None = None
    """Serve the judge's model beside the run."""

    def protected_time(self) -> timedelta:
        """How long Beaker will not preempt the job."""
        asked = parse_duration(self.min_runtime or "0", "min_runtime")
        return asked if self.preemptible else max(asked, NOT_PREEMPTIBLE_RUNTIME)

    def validate(self) -> None:
        for key, least in (("retries", 0), ("nodes", 1), ("gpus", 0), ("gpu_gib", 1)):
            if (value := getattr(self, key)) is not None and value < least:
                raise UsageError(f"launch.{key} must be at least {least}, not {value}.")
        if min(self.learners, default=0) < 1:
            raise UsageError("launch.learners takes a number from 1 up for each node with learners, such as [8, 8].")
        if self.name is not None and not re.fullmatch(_NAME, self.name, re.ASCII):
            raise UsageError(f"launch.name may have only letters, digits, '_', '.' and '-', unlike '{self.name}'.")
        if not self.clusters or not all(re.fullmatch(f"({_NAME}/)?{_NAME}", name) for name in self.clusters):
            raise UsageError(f"launch.clusters must be names, as in [ai2/jupiter, ai2/ceres], not {self.clusters}.")
        for bucket, mount in self.weka.items():
            if not mount.startswith("/") or not mount.strip("/"):
                raise UsageError(f"launch.weka.{bucket} must be an absolute path, such as /weka/{bucket}.")
        for package in self.packages:
            if not re.fullmatch(r"\w.*", package):
                raise UsageError(f"launch.packages takes pip requirements, such as 'sympy>=1.13', not {package!r}.")
        for hostname in self.hostnames:
            if not re.fullmatch(_NAME, hostname, re.ASCII):
                raise UsageError(f"launch.hostnames must be a list of names, as in [node1, node2], not {hostname!r}.")
        if self.cuda not in (None, 12, 13):
            raise UsageError(f"launch.cuda must be 12, 13 or null, not {self.cuda!r}.")
        if not re.fullmatch(r"\d+(\.\d+)? ?[kKMGT]i?B", self.shared_memory):
            raise UsageError(f"launch.shared_memory must be a size, such as 10GiB, not '{self.shared_memory}'.")
        self.protected_time()
        if self.timeout is not None and not parse_duration(self.timeout, "timeout"):
            raise UsageError("launch.timeout must be above 0, or null for no limit.")
        if self.judge is not None and self.judge.gpus < 1:
            raise UsageError(f"launch.judge.gpus must be at least 1, not {self.judge.gpus}.")
        self._validate_variables()

    def _validate_variables(self) -> None:
        """No message repeats a value, since it may be a secret."""
        for variable in (*self.env, *self.secrets):
            if not re.fullmatch(r"[A-Za-z_]\w*", str(variable), re.ASCII):
                raise UsageError(f"launch: '{variable}' cannot be the name of an environment variable.")
            if variable in self.env and variable in self.secrets:
                raise UsageError(f"{variable} is in both launch.env and launch.secrets. Remove one.")
        advice = "Store the value with `beaker secret write NAME`, and give --launch.secrets.{}=NAME."
        for variable in self.env:
            if re.fullmatch(_SECRET_VARIABLE, variable.upper()):
                raise UsageError(f"launch.env.{variable} would show a secret in the job. {advice.format(variable)}")
        for variable, name in self.secrets.items():
            if re.fullmatch(_SECRET_VALUE, name) or not re.fullmatch(_NAME, name, re.ASCII):
                raise UsageError(f"launch.secrets.{variable} looks like a value, not a name. {advice.format(variable)}")

"""What the launcher tells the nodes. It lies at the top of the job's archive, as job.json."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

Task = Literal["train", "doctor", "eval"]

RECIPE_FILE = "olmo_rl_job.py"
"""The recipe that the job's commands are given, among the user's files."""


def job_folder() -> Path:
    """Where this node unpacked the archive."""
    return Path(os.environ["OLMO_RL_JOB"])


@dataclass(frozen=True)
class Judge:
    gpus: int
    arguments: list[str]
    """Of `vllm serve`."""
    key_variable: str
    """Where the run looks for the server's key."""


@dataclass(frozen=True)
class Manifest:
    task: Task
    learners: list[int]
    """On each of the first nodes."""
    gpus: int = 0
    """On each node."""
    cuda: int = 0
    ray: bool = False
    engine_shares_gpu: bool = False
    judge: Judge | None = None
    steps: int | None = None
    description: str = ""
    image: str = ""
    torch_backend: str | None = None
    """Where uv finds torch, if not on PyPI."""
    files_digest: str | None = None
    """Of the user's files, if there are any."""

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()

    @classmethod
    def read(cls) -> Self:
        fields = json.loads((job_folder() / "job.json").read_text())
        if fields["judge"] is not None:
            fields["judge"] = Judge(**fields["judge"])
        return cls(**fields)

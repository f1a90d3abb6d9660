"""Prints the path of the job's Python environment, which it builds if no earlier job with the same pins has.

The image's Python runs this file before anything is installed, so it uses the standard library only.
"""

import fcntl
import hashlib
import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any


def say(message: str) -> None:
    print(f"olmo-rl: {message}", file=sys.stderr, flush=True)


def environment_name(job_folder: Path, job: dict[str, Any]) -> str:
    """A digest of all that decides what is installed."""
    lists = [(job_folder / name).read_text() for name in ("requirements.txt", "constraints.txt")]
    identity = json.dumps([job["image"], sys.executable, sys.version, lists])
    stack = f"cuda{job['cuda']}" if job["gpus"] else "cpu"
    return f"{stack}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def build(folder: Path, job_folder: Path, job: dict[str, Any]) -> None:
    venv.create(folder, symlinks=True)
    # The image's own packages, such as flash-attn, stay in reach behind ours. Python reads these files by name order.
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "zz_image.pth").write_text("".join(lines))

    python = str(folder / "bin" / "python")
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-c", "constraints.txt"]
    if job["gpus"]:
        # uv takes nothing from the image, so each package is the pinned build.
        uv = [python, "-m", "uv", "pip", "install", "--quiet", "--no-cache", "--compile-bytecode", "--python", python]
        if job["torch_backend"]:
            uv.append(f"--torch-backend={job['torch_backend']}")
        commands = [[*pip, "--ignore-installed", "uv"], [*uv, "-c", "constraints.txt", "-r", "requirements.txt"]]
    elif _image_suffices(pip, job_folder):
        commands = []
    else:
        commands = [[*pip, "-r", "requirements.txt"]]
    for command in commands:
        subprocess.run(command, cwd=job_folder, stdout=sys.stderr, check=True)


def _image_suffices(pip: list[str], job_folder: Path) -> bool:
    """An image for CPUs may leave out what its packages require only on a GPU, as one with vLLM does."""
    trial = [*pip, "--dry-run", "--no-index", "--no-deps", "-r", "requirements.txt"]
    return subprocess.run(trial, cwd=job_folder, capture_output=True).returncode == 0


def prepare(job_folder: Path, environments: Path) -> Path:
    job = json.loads((job_folder / "job.json").read_text())
    folder = environments / environment_name(job_folder, job)
    ready = folder / "ready"
    if not ready.exists():
        environments.mkdir(parents=True, exist_ok=True)
        # One node builds, and the others, of this job or another, wait. The lock ends with its holder.
        with open(f"{folder}.lock", "w") as lock:
            say(f"waiting for the environment {folder}, which is built once")
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                say("installing the job's packages")
                shutil.rmtree(folder, ignore_errors=True)  # A job was stopped while it built this.
                build(folder, job_folder, job)
                ready.touch()
    return folder


def main() -> None:
    job_folder = Path(os.environ["OLMO_RL_JOB"])
    environments = Path(os.environ.get("OLMO_RL_ENVIRONMENTS", job_folder / "environments"))
    try:
        print(prepare(job_folder, environments))
    except subprocess.CalledProcessError:
        sys.exit("olmo-rl: error: The job's packages did not install, for the cause above. Check launch.packages.")
    except OSError as error:
        sys.exit(f"olmo-rl: error: The job cannot build its environment in {environments}: {error}")


if __name__ == "__main__":
    main()

"""`python -m olmo_rl.launch.node SAVE_FOLDER`: one replica, in the job's own environment."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from olmo_rl.launch.node.manifest import RECIPE_FILE, Manifest, job_folder
from olmo_rl.launch.node.progress import Progress
from olmo_rl.launch.node.replicas import Replicas
from olmo_rl.launch.node.supervisor import NodeSupervisor

_ENDINGS = {0: "finished", 1: "failed"}


def keep_files(source: Path, target: Path) -> Path:
    """Copies the user's files to where they outlast the container, so the paths that the run records stay true."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".copy-", dir=target.parent) as temporary:
            copy = shutil.copytree(source, Path(temporary, "files"))
            try:
                copy.rename(target)
            except OSError:
                if not target.exists():  # Otherwise another replica was first.
                    raise
    return target


def main(save_folder: str) -> int:
    manifest = Manifest.read()
    rank, count = int(os.environ.get("BEAKER_REPLICA_RANK", 0)), int(os.environ.get("BEAKER_REPLICA_COUNT", 1))
    leader = os.environ["BEAKER_LEADER_REPLICA_HOSTNAME"] if count > 1 else "127.0.0.1"
    os.environ["OLMO_RL_SAVE_FOLDER"] = save_folder
    flags, shared = [f"--save-folder={save_folder}"], Path(save_folder)
    watched = shared
    if "://" in save_folder:
        from olmo_rl.store.mirror import Mirror  # It imports torch, which this process otherwise does without.

        # The job has one node. The path is the same in every container, since the run records where its files are.
        shared = Path(tempfile.gettempdir(), "olmo-rl-job")
        flags.append(f"--trainer.work_dir={shared}")
        watched = Mirror(save_folder, str(shared)).local

    work = job_folder() / "work"
    try:
        if manifest.task == "train" and manifest.files_digest:
            work = keep_files(work, shared / "job-files" / manifest.files_digest)
        if kernel_cache := os.environ.get("PYTORCH_KERNEL_CACHE_PATH"):
            os.makedirs(kernel_cache, exist_ok=True)  # torch caches nothing in a folder that is missing.
    except OSError as error:
        sys.exit(f"olmo-rl: error: {error}")
    os.chdir(work)

    if manifest.task == "eval":
        program = ["-m", "olmo_rl.launch.node.evaluate"]
    else:
        program = ["-m", "olmo_rl", manifest.task, RECIPE_FILE, *flags]
    progress = Progress(manifest, watched) if rank == 0 and manifest.task == "train" else None
    status = NodeSupervisor(Replicas(rank, count, leader), manifest, program, shared).run()
    if progress is not None:
        progress.close(_ENDINGS.get(status, "interrupted"))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

"""Where things are in a run folder."""

import re
import shutil
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from olmo_rl.errors import UsageError

LEDGER_FILE = "ledger.parquet"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"

    @classmethod
    def existing(cls, path: Path | str) -> "RunFolder":
        folder = cls(path)
        if not folder.metrics.is_file():
            raise UsageError(f"{path} is not a run folder: it has no metrics.jsonl. Give the --save-folder of a run.")
        return folder

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step{step:06d}.parquet"

    def witness(self, step: int) -> Path:
        return self.path / "witness" / f"step{step:06d}.json"

    def evaluation(self, step: int, name: str) -> Path:
        return self.path / "eval" / f"step{step:06d}" / name

    def exported(self, step: int) -> Path:
        return self.path / "hf" / f"step{step:06d}"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step{step}"

    def rollout_steps(self) -> list[int]:
        return sorted(step for step, _ in _by_step(self.path / "rollouts"))

    def checkpoint_steps(self) -> list[int]:
        """The whole checkpoints. OLMo-core writes `.metadata.json` last, and removes it first."""
        return sorted(step for step, path in _by_step(self.path) if (path / ".metadata.json").is_file())

    def lock(self) -> BaseFileLock:
        """Keeps other runs out until it is released or this process ends. This process may take it again."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path.resolve() / ".lock", is_singleton=True, thread_local=False)
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"Another run is using {self.path}. Stop it, or choose another --save-folder.") from None
        except OSError as error:
            raise UsageError(f"Cannot write in {self.path}: {error.strerror}. Choose another --save-folder.") from None
        return lock

    def roll_back(self, step: int) -> None:
        """Removes what a run wrote after the checkpoint of `step`, and checkpoints that it did not finish."""
        whole = self.checkpoint_steps()
        if whole and whole[-1] > step:
            raise UsageError(
                f"{self.path} holds a checkpoint of step {whole[-1]}, but this run starts at step {step} and would "
                "overwrite its records. Let it load the checkpoint, or choose another --save-folder."
            )
        doomed = [path for at, path in _by_step(self.path) if at not in whole or path.name.endswith("-tmp")]
        for name in ("rollouts", "witness", "eval", "hf"):
            doomed += [path for at, path in _by_step(self.path / name) if at > step]
        for path in doomed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    matches = [(re.fullmatch(r"step(\d+)(-tmp|\.parquet|\.json)?", p.name), p) for p in folder.glob("step*")]
    return [(int(match[1]), path) for match, path in matches if match]

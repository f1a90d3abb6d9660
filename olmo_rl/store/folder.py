"""Where things are in a run folder."""

import itertools
import logging
import re
import shutil
from pathlib import Path

from filelock import BaseFileLock

from olmo_rl.errors import UsageError
from olmo_rl.store.files import lock_folder

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.parquet"
_CHECKPOINT_PART = re.compile(r"train|model_and_optim|ledger\.parquet|model\.json|tmp\w+|\..*")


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
        return lock_folder(self.path, "run", "--save-folder")

    def roll_back(self, step: int) -> None:
        """Removes what a run wrote after the checkpoint of `step`, and checkpoints that it did not finish."""
        whole = self.checkpoint_steps()
        if whole and whole[-1] > step:
            raise UsageError(
                f"{self.path} holds a checkpoint of step {whole[-1]}, but this run starts at step {step} and would "
                "overwrite its records. Let it load the checkpoint, or choose another --save-folder."
            )
        for at, path in _by_step(self.path):
            is_unfinished = at not in whole or path.name.endswith("-tmp")
            if is_unfinished and path.is_dir() and all(_CHECKPOINT_PART.fullmatch(p.name) for p in path.iterdir()):
                shutil.rmtree(path)
        folders = ("rollouts", "witness", "eval", "hf")
        later = [path for name in folders for at, path in _by_step(self.path / name) if at > step]
        if not whole:
            self._set_aside(later + [self.metrics] * (self.metrics.exists() and self.metrics.stat().st_size > 0))
            return
        for path in later:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _set_aside(self, paths: list[Path]) -> None:
        """With no checkpoint beside them, these may be a finished run's only results, or not ours at all."""
        if paths:
            aside = next(path for n in itertools.count(1) if not (path := self.path / f"earlier-{n}").exists())
            for path in paths:
                (target := aside / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
            log.warning(f"With no checkpoint to resume, the run starts anew. Earlier records are now in {aside}.")


def find_checkpoint(path: Path) -> Path | None:
    """The path itself if it is a checkpoint, or the last one of the run that it holds."""
    if (path / "model_and_optim").is_dir():
        return path
    steps = RunFolder(path).checkpoint_steps()
    return RunFolder(path).checkpoint(steps[-1]) if steps else None


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    matches = [(re.fullmatch(r"step(\d+)(-tmp|\.parquet|\.json)?", p.name), p) for p in folder.glob("step*")]
    return [(int(match[1]), path) for match, path in matches if match]

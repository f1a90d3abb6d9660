"""Where things are in a run folder."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import BaseFileLock

from olmo_rl.errors import UsageError
from olmo_rl.store.files import is_locked, lock_folder, move_aside, write_atomically
from olmo_rl.store.metrics import read_metrics

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.parquet"
WHOLE_MARK = ".metadata.json"
"""OLMo-core writes it last in a checkpoint, and removes it first."""
_CHECKPOINT_PART = re.compile(r"train|model_and_optim|\w+\.(parquet|json|jinja)|tmp\w+|\..*")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.wandb_link = self.path / "wandb-link.txt"
        self.rollouts_draft = self.path / "rollouts" / ".next.tmp"
        """The rollouts of the step under way. Like every `.tmp` file, it is never uploaded."""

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
        """Those of the whole checkpoints."""
        return sorted(step for step, path in _by_step(self.path) if (path / WHOLE_MARK).is_file())

    def lock(self) -> BaseFileLock:
        return lock_folder(self.path, "run", "--save-folder")

    def is_in_use(self) -> bool:
        """Whether a run holds the folder now."""
        return is_locked(self.path)

    def records_by_step(self) -> list[tuple[int, Path]]:
        """The rollouts, witness records, evaluations and exports, each with its step."""
        records = []
        for name in ("rollouts", "witness", "eval", "hf"):
            records += _by_step(self.path / name)
        return records

    def roll_back(self, step: int, also: Sequence[Path] = ()) -> None:
        """Moves aside what a run wrote after the checkpoint of `step`, so that it can take those steps again."""
        whole = self.checkpoint_steps()
        if whole and whole[-1] > step:
            raise UsageError(
                f"{self.path} holds a checkpoint of step {whole[-1]}, but this run starts at step {step} and would "
                "overwrite its records. Let it load the checkpoint, or choose another --save-folder."
            )
        in_the_way = [path for at, path in self.records_by_step() if at > step]
        in_the_way += [path for path in also if path.exists()]
        for at, path in _by_step(self.path):
            if not _holds_only_checkpoint_parts(path):
                continue  # It is the user's.
            if path.name.endswith("-tmp"):
                shutil.rmtree(path)  # Our own draft of a save that was cut short.
            elif at not in whole and any(path.iterdir()):
                in_the_way.append(path)  # It may be a whole one, copied without its hidden files.
        has_later_metrics = any(row["step"] > step for row in read_metrics(self.metrics))
        if not whole and self.metrics.exists() and self.metrics.stat().st_size:
            in_the_way.append(self.metrics)
            has_later_metrics = False
        if not in_the_way and not has_later_metrics:
            return

        aside = move_aside(in_the_way, self.path)
        if has_later_metrics:
            write_atomically(aside / self.metrics.name, self.metrics.read_bytes())
        if whole:
            log.warning(f"The run goes on from its checkpoint of step {step}. {_describe(in_the_way, aside)}")
        else:
            log.warning(f"With no whole checkpoint to resume, the run starts anew. {_describe(in_the_way, aside)}")


def _holds_only_checkpoint_parts(path: Path) -> bool:
    return path.is_dir() and all(_CHECKPOINT_PART.fullmatch(part.name) for part in path.iterdir())


def _describe(moved: list[Path], aside: Path) -> str:
    notable = []
    for path in sorted(moved):
        if path.parent == aside.parent and path.name.startswith("step"):
            notable.append(f"{path.name} (a checkpoint with no {WHOLE_MARK})")
        elif path.parent.name == "hf":
            notable.append(f"the model hf/{path.name}")
    among_them = f", among them {', '.join(notable)}" if notable else ""
    return f"The records that were in its way are now in {aside}{among_them}."


def find_checkpoint(path: Path) -> Path | None:
    """The path itself if it is a checkpoint, or the last one of the run that it holds."""
    if (path / "model_and_optim").is_dir():
        return path
    steps = RunFolder(path).checkpoint_steps()
    return RunFolder(path).checkpoint(steps[-1]) if steps else None


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    matches = [(re.fullmatch(r"step(\d+)(-tmp|\.parquet|\.json)?", p.name), p) for p in folder.glob("step*")]
    return [(int(match[1]), path) for match, path in matches if match]

"""A new run folder that begins as a copy of another, up to one of its checkpoints."""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from olmo_rl.errors import UsageError
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import config_json
from olmo_rl.run.stored_config import read_run_config, stage_config
from olmo_rl.store.files import explaining_write_errors, write_atomically
from olmo_rl.store.folder import RunFolder, find_checkpoint
from olmo_rl.store.integrity import require_whole
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.run_record import read_run_record, write_run_record


class Branch:
    """The branch has the checkpoint and the records of the steps before it, so it audits and replays on its own."""

    def __init__(self, run_or_checkpoint: Path, save_folder: Path) -> None:
        checkpoint = find_checkpoint(run_or_checkpoint.resolve())
        self._source = RunFolder(checkpoint.parent if checkpoint else run_or_checkpoint)
        steps = {self._source.checkpoint(step): step for step in self._source.checkpoint_steps()}
        if checkpoint not in steps or not self._source.config.exists():
            raise UsageError(
                f"{run_or_checkpoint} is not a checkpoint in a run folder with a config.json, nor such a folder. "
                "To start from weights alone, use `olmo-rl train` with --trainer.load_path."
            )
        self._checkpoint, self._step = checkpoint, steps[checkpoint]
        self._target = RunFolder(save_folder)
        self._record = read_run_record(self._source)

    def config(self) -> BaseRunConfig:
        """That which the checkpoint was trained with, saving in the new folder."""
        stages = self._record.stages_up_to(self._step)
        config = stage_config(self._source, self._record, stages[-1]) if stages else read_run_config(self._source)
        config.trainer.save_folder = str(self._target.path)
        return config

    def create(self) -> None:
        """Fills the new folder, unless it is this branch already. It appears whole or not at all."""
        target = self._target.path
        if read_run_record(self._target).branched_from == str(self._checkpoint):
            return
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UsageError(f"{target} is not empty, and is no branch of {self._checkpoint}. Choose another folder.")
        require_whole(self._checkpoint)
        with explaining_write_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
                draft = RunFolder(Path(scratch, "run"))
                self._copy_to(draft)
                draft.path.rename(target)

    def _copy_to(self, draft: RunFolder) -> None:
        source = self._source
        shutil.copytree(self._checkpoint, draft.checkpoint(self._step))
        for step, path in source.records_by_step():
            if step <= self._step and path != source.exported(step):  # Models are large, and stay with their run.
                copy = draft.path / path.relative_to(source.path)
                copy.parent.mkdir(exist_ok=True)
                if path.is_dir():
                    shutil.copytree(path, copy)
                else:
                    shutil.copy(path, copy)
        rows = [json.dumps(row) + "\n" for row in read_metrics(source.metrics) if row["step"] <= self._step]
        write_atomically(draft.metrics, "".join(rows).encode())
        write_atomically(draft.config, config_json(self.config()).encode())
        history = self._record.stages_up_to(self._step)
        write_run_record(draft, dataclasses.replace(self._record, history=history, branched_from=str(self._checkpoint)))

"""Taking over a save folder: whether its run may go on with this config, and the record of what it trains with."""

import dataclasses
import logging
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from olmo_core.train import DurationUnit, Trainer
from olmo_core.train.callbacks import Callback

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.data.sft import SftDataset
from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import UsageError
from olmo_rl.nn.fingerprint import weights_fingerprint
from olmo_rl.nn.hub import stop_tokens
from olmo_rl.notices import NOTICE
from olmo_rl.run.changes import (
    describe_changes,
    find_changes,
    refuse_changes_with_no_steps_left,
    warn_of_a_jump_in_the_rate,
)
from olmo_rl.run.codec import encode
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.run.config_file import config_data, config_json, read_config_data
from olmo_rl.run.logs import RUN_BEGINS, RUN_GOES_ON
from olmo_rl.run.revisions import pin_revisions, resolve_revisions
from olmo_rl.run.sft_config import SftRunConfig
from olmo_rl.run.stored_config import own_import_folders, read_run_config, stage_config
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.run_record import RunRecord, Stage, read_run_record, write_run_record
from olmo_rl.store.settings import check_settings
from olmo_rl.train.base_module import LearnerTrainModule

log = logging.getLogger(__name__)


class Takeover:
    """Every rank makes one, before the model loads. It refuses a config that the folder's run cannot go on with.

    `inherited` is the record of the run that a replay repeats, whose revisions and date it shares.
    """

    def __init__(self, config: BaseRunConfig, control: ControlGroup, inherited: RunRecord | None = None) -> None:
        self._folder = RunFolder(config.trainer.save_folder)
        self._control = control
        saved_steps = self._folder.checkpoint_steps()
        self._resumes = bool(saved_steps)
        self._step = max(saved_steps, default=0)
        self._earlier = _read_earlier_config(self._folder)

        threads = config.threads
        if threads is None and self._resumes and self._earlier is not None:
            threads = self._earlier.threads
        self.threads = threads or torch.get_num_threads()
        self.config = config.replace(threads=self.threads)
        """As it is stored: with the thread count that rounding depends on."""

        self._changes = find_changes(self._earlier, self.config) if self._earlier is not None else {}
        # With no checkpoint, the same command still goes on with its first evaluation.
        self._is_same_run = self._resumes or not self._changes
        self._record = RunRecord()
        if self._is_same_run and self._folder.record.exists():
            self._record = read_run_record(self._folder)
        elif inherited is not None:
            self._record = dataclasses.replace(inherited, history=[], branched_from=None)

    def check_and_pin(self) -> BaseRunConfig:
        """The config to build: with the hub's revisions and the date that the run began with."""
        if self._resumes and self._earlier is not None:
            check_settings(encode(self._earlier.fixed_settings()), encode(self.config.fixed_settings()))
            duration = self.config.trainer.max_duration
            if duration.unit == DurationUnit.steps:
                self._check_steps_left(duration.value)
        pinned = self._pin(self.config)
        if self._resumes:
            self._check_model(pinned)
        return pinned

    def attach(self, trainer: Trainer, pinned: BaseRunConfig) -> None:
        """Says what changed, and has it recorded."""
        if self._resumes:
            self._check_steps_left(trainer.max_steps or 0)
        if self._control.rank != 0:
            return
        log.info(RUN_GOES_ON if self._resumes else RUN_BEGINS)
        self._describe_run(trainer, pinned)
        recorder = _Recorder(self._folder, self._record, config_json(self.config))
        trainer.add_callback("olmo_rl_record", recorder)
        if not self._resumes:
            another_runs = [self._folder.config, self._folder.record, self._folder.evaluation(0, "")]
            self._folder.roll_back(0, also=[] if self._is_same_run else another_runs)
            recorder.write()
        elif self._changes and self._earlier is not None and self._step < (trainer.max_steps or 0):
            log.log(NOTICE, f"Resuming after step {self._step:,} with changes:\n{describe_changes(self._changes)}")
            warn_of_a_jump_in_the_rate(self._earlier, self.config, self._step)

    def _check_steps_left(self, last_step: int) -> None:
        if last_step <= self._step:
            refuse_changes_with_no_steps_left(self._changes, self._folder.path, self._step)

    def _pin(self, config: BaseRunConfig) -> BaseRunConfig:
        known = self._record.revisions
        found = {}
        if self._control.rank == 0:  # Ranks that each asked the hub could get different answers.
            for name, commit in resolve_revisions(pin_revisions(config, known)).items():
                if commit not in known.values():
                    found[name] = commit
        self._record.revisions = known | self._control.broadcast(found)
        pinned = pin_revisions(config, self._record.revisions)
        if isinstance(pinned, RunConfig | SftRunConfig) and pinned.dataset.date is None:
            today = self._control.broadcast(datetime.now().date().isoformat())
            pinned.dataset.date = self._record.prompting.get("date") or today
        return pinned

    def _check_model(self, pinned: BaseRunConfig) -> None:
        """A model is known by its weights, wherever they are. Only a run with no record is held to the name."""
        recorded = self._record.model_fingerprint
        if recorded is None:
            if "model.name" in self._changes:
                old, new = self._changes["model.name"]
                check_settings({"model.name": old}, {"model.name": new})
        elif weights_fingerprint(pinned.model.source) != recorded:
            began_with = self._record.history[0].config["model"]["name"]
            raise UsageError(
                f"This run cannot resume: model.name is '{pinned.model.name}', whose weights are not those that "
                f"'{began_with}' had when the run began. Give that model, or choose another --save-folder."
            )

    def _describe_run(self, trainer: Trainer, pinned: BaseRunConfig) -> None:
        record, module = self._record, trainer.train_module
        assert isinstance(module, LearnerTrainModule)
        record.model_fingerprint = record.model_fingerprint or weights_fingerprint(pinned.model.source)
        record.import_folders = own_import_folders()
        dataset = getattr(trainer.data_loader, "dataset", None)  # A replay has none.
        if dataset is not None:
            record.data_fingerprint = dataset.fingerprint
        elif record.prompting:
            module.learner.prompting = record.prompting
        if isinstance(dataset, PromptDataset | SftDataset):
            record.prompting = dict(dataset.prompting)
            record.stop_tokens = list(dataset.renderer.stop_tokens(stop_tokens(pinned.model.source)))

        if self._resumes and not record.history and self._earlier is not None:
            record.history = [Stage(0, read_config_data(self._folder.config))]  # All that release 0.1.0 kept.
        record.history = record.stages_up_to(self._step)
        stage = Stage(
            after_step=self._step,
            config=config_data(self.config),
            directory=str(Path.cwd()),
            started=datetime.now().astimezone().isoformat(timespec="seconds"),
            ranks=self._control.size,
            precision=module.precision,
        )
        if record.history:
            last = record.history[-1]
            stage.changes = find_changes(stage_config(self._folder, record, last), self.config)
            same_place = (last.directory, last.ranks, last.precision) == (stage.directory, stage.ranks, stage.precision)
            if same_place and last.config == stage.config:
                return
        record.history.append(stage)


def _read_earlier_config(folder: RunFolder) -> BaseRunConfig | None:
    if not folder.config.exists():
        return None
    try:
        return read_run_config(folder)
    except UsageError as error:
        raise UsageError(f"The save folder holds a run that this one cannot take over. {error}") from error


@dataclass
class _Recorder(Callback):
    """A resumed run replaces its records only when it trains, so they never hold settings that did not."""

    folder: RunFolder
    record: RunRecord
    config_text: str
    written: bool = False

    def write(self) -> None:
        if not self.written:
            write_run_record(self.folder, self.record)
            write_atomically(self.folder.config, self.config_text.encode())
            self.written = True

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.write()

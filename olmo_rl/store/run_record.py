"""`run.json`: what a run was started from, and the settings under which each of its steps was trained."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from olmo_rl.store.files import damaged, read_json, write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.formats import Format

FORMAT: Format[dict[str, Any]] = Format()


@dataclass
class Stage:
    """The steps that were trained with one config: from the run's start, or from a resume that changed something."""

    after_step: int
    config: dict[str, Any]
    """As in `config.json`."""
    changes: dict[str, list[Any]] = field(default_factory=dict)
    """Each key that differs from the stage before, with its old and its new value."""
    directory: str | None = None
    """The working directory, from which the config's relative paths start."""
    started: str | None = None
    ranks: int | None = None
    precision: str | None = None
    """That which the learner computed in, where the config may only say `auto`."""


@dataclass
class RunRecord:
    """A folder of release 0.1.0 has none until it is resumed, so nothing here is certain to be known."""

    model_fingerprint: str | None = None
    data_fingerprint: str | None = None
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each model and dataset from the hub."""
    prompting: dict[str, Any] = field(default_factory=dict)
    """The chat template, its variables, the system prompt and the date, under the dataset section's keys."""
    stop_tokens: list[int] = field(default_factory=list)
    import_folders: list[str] = field(default_factory=list)
    """Where the user's own modules were looked for."""
    branched_from: str | None = None
    history: list[Stage] = field(default_factory=list)

    def stages_up_to(self, step: int) -> list[Stage]:
        """Those that the weights of this step came from. A later one was rolled back, or trained nothing."""
        return [stage for stage in self.history if stage.after_step < step]


def read_run_record(folder: RunFolder) -> RunRecord:
    if not folder.record.exists():
        return RunRecord()
    fields = read_json(folder.record)
    fields = FORMAT.upgrade(folder.record, fields.pop("format", None), fields)
    try:
        fields["history"] = [Stage(**stage) for stage in fields["history"]]
        return RunRecord(**fields)
    except (KeyError, TypeError) as error:
        raise damaged(folder.record, error) from error


def write_run_record(folder: RunFolder, record: RunRecord) -> None:
    fields = {"format": FORMAT.version} | dataclasses.asdict(record)
    write_atomically(folder.record, json.dumps(fields, indent=2).encode() + b"\n")

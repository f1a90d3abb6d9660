"""What a step's backward passes saw, on disk."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from olmo_rl.store.files import damaged, read_json, write_atomically
from olmo_rl.store.formats import Format
from olmo_rl.types import Visit

ZERO_ADVANTAGE = "zero advantage"


@dataclass
class WitnessRecord:
    """One step's record. Only `visits` comes from the backward pass; the audit checks the rest against the rollouts."""

    epochs: int
    """How often each sample was to be visited."""
    witnessed: bool = True
    step_skipped: bool = False
    """The Trainer was told to skip this step."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Samples left out on purpose, with the reason."""
    abandoned: list[str] = field(default_factory=list)
    """A sample, once for each of its updates that was not finite and therefore not applied."""
    culprits: list[str] = field(default_factory=list)
    """The samples that made those updates non-finite."""
    visits: list[Visit] = field(default_factory=list)
    """An episode whose history was rewritten has one for each of its contexts, in each epoch."""
    advantaged_tokens: dict[str, int] | None = None
    """How many tokens of each sample had an advantage. None where the audit can tell that from the group's mean."""
    users_loss: bool = False
    """The loss was the user's own, which may pass over a sample without saying why."""
    grad_norms: list[float] = field(default_factory=list)
    """Of each update that was applied."""
    code_checksums: dict[str, int] = field(default_factory=dict)
    """Of the files that held the user's loss and advantage, by function."""


def _add_contexts_and_advantages(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew only advantages against the group's mean, and neither what was read nor what was clipped."""
    visits = [visit | {"context_checksum": None, "held_back": None} for visit in fields["visits"]]
    return fields | {"visits": visits, "advantaged_tokens": None, "users_loss": False}


FORMAT = Format(_add_contexts_and_advantages)


def write_witness_record(path: Path, record: WitnessRecord) -> None:
    write_atomically(path, json.dumps({"format": FORMAT.version} | dataclasses.asdict(record)).encode())


def read_witness_record(path: Path) -> WitnessRecord:
    fields = read_json(path)
    try:
        fields = FORMAT.upgrade(path, fields.pop("format", None), fields)
        fields["visits"] = [Visit(**visit) for visit in fields["visits"]]
        return WitnessRecord(**fields)
    except (KeyError, TypeError) as error:
        raise damaged(path, error) from error

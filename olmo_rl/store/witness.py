"""What a step's backward passes saw, on disk."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from olmo_rl.store.files import check_format, read_json, write_atomically
from olmo_rl.types import Visit

FORMAT = 1
ZERO_ADVANTAGE = "zero advantage"


@dataclass
class Testimony:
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


def write_testimony(path: Path, testimony: Testimony) -> None:
    write_atomically(path, json.dumps({"format": FORMAT} | dataclasses.asdict(testimony)).encode())


def read_testimony(path: Path) -> Testimony:
    fields = read_json(path)
    check_format(path, fields.pop("format", None), FORMAT)
    fields["visits"] = [Visit(**visit) for visit in fields["visits"]]
    return Testimony(**fields)

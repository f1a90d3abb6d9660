"""How a run ended. The closing summary, the exit status and the report all read this one value."""

import dataclasses
import enum
import json
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_rl.store.files import damaged, read_json, write_atomically
from olmo_rl.store.formats import Format

FORMAT: Format[dict[str, Any]] = Format()
ENDING_FILE = "ending.json"


class Outcome(enum.StrEnum):
    """From best to worst. When a run meets several, the worst is its ending."""

    RUNNING = "running"
    """Stored when a run starts, so it is also what a run that was killed leaves."""
    FINISHED = "finished"
    SOLVED = "solved"
    """It stopped early, because there is nothing left to learn."""
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclass(frozen=True)
class Ending:
    """Why a run ended, and at which step.

    ending = read_ending("runs/tiny")
    print(ending.outcome, ending.step, ending.reason)
    """

    outcome: Outcome
    step: int
    reason: str = ""
    skipped_updates: int = 0
    """In the whole run, for a loss or a gradient that was not finite."""

    @property
    def is_success(self) -> bool:
        return self.outcome in (Outcome.FINISHED, Outcome.SOLVED)

    @property
    def exit_status(self) -> int:
        """An interrupted run's is 128 plus the signal's number, as in a shell. Any other request counts as SIGTERM."""
        if self.is_success:
            return 0
        if self.outcome != Outcome.INTERRUPTED:
            return 1
        first_word = self.reason.partition(" ")[0]
        return 128 + signal.Signals.__members__.get(first_word, signal.SIGTERM)

    def is_worse_than(self, other: "Ending") -> bool:
        order = list(Outcome)
        return order.index(self.outcome) > order.index(other.outcome)

    def __str__(self) -> str:
        if self.outcome == Outcome.RUNNING:
            return f"Running since step {self.step:,}, or killed with no time to say so."
        verb = "Stopped early" if self.outcome == Outcome.SOLVED else self.outcome.capitalize()
        return f"{verb} at step {self.step:,}" + (f": {self.reason.rstrip('.')}." if self.reason else ".")


def write_ending(run: Path, ending: Ending) -> None:
    record = {"format": FORMAT.version, **dataclasses.asdict(ending)}
    write_atomically(run / ENDING_FILE, json.dumps(record, indent=2).encode() + b"\n")


def read_ending(run: Path | str) -> Ending | None:
    """None for a folder of a release that stored no ending."""
    path = Path(run, ENDING_FILE)
    if not path.exists():
        return None
    record = read_json(path)
    record = FORMAT.upgrade(path, record.pop("format", None), record)
    try:
        return Ending(Outcome(record.pop("outcome")), **record)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error

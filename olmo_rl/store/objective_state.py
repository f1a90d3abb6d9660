"""What a user's loss and advantage remember from step to step, in a checkpoint. Most have no such file."""

import json
from pathlib import Path
from typing import Any

from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.formats import Format

FORMAT = Format[dict[str, Any]]()
OBJECTIVE_FILE = "objective.json"


def write_objective_state(checkpoint: Path, advantage_state: Any, loss_states: list[Any]) -> None:
    """Advantages are computed on rank 0, and each rank has a loss of its own. None stands for no state."""
    if advantage_state is not None or loss_states[0] is not None:
        record = {"format": FORMAT.version, "advantages": advantage_state, "losses": loss_states}
        write_atomically(checkpoint / OBJECTIVE_FILE, json.dumps(record).encode())


def read_objective_state(checkpoint: Path) -> tuple[Any, list[Any]]:
    path = checkpoint / OBJECTIVE_FILE
    if not path.exists():
        return None, [None]
    record = read_json(path)
    record = FORMAT.upgrade(path, record.pop("format", None), record)
    return record["advantages"], record["losses"]

"""The file in a checkpoint that tells which model training started from."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.formats import Format

FORMAT: Format[dict[str, Any]] = Format()
_NAME = "origin.json"


@dataclasses.dataclass(frozen=True)
class Origin:
    name: str
    """As `model.name`, but a folder's path is absolute."""
    commit: str | None
    settings: str
    """The fingerprint of its config and tokenizer, which an export copies."""
    weights: str | None
    """The fingerprint of its weights, if the checkpoint holds only adapters and so depends on them."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Origin | None":
        """Release 0.1.0 recorded none."""
        file = checkpoint / _NAME
        if not file.is_file():
            return None
        record = read_json(file)
        return cls(**FORMAT.upgrade(file, record.pop("format", None), record))

    def write(self, checkpoint: Path) -> None:
        record = {"format": FORMAT.version, **dataclasses.asdict(self)}
        write_atomically(checkpoint / _NAME, json.dumps(record).encode())

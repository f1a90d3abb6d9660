"""The file that tells which model a checkpoint's tensors belong to."""

import json
from pathlib import Path
from typing import Any

from olmo_rl.store.files import check_format, read_json, write_atomically

FORMAT = 1
_NAME = "model.json"


def write_model_record(checkpoint: Path, model: dict[str, Any]) -> None:
    write_atomically(checkpoint / _NAME, json.dumps({"format": FORMAT, "model": model}).encode())


def read_model_record(checkpoint: Path) -> dict[str, Any]:
    record = read_json(checkpoint / _NAME)
    check_format(checkpoint / _NAME, record.get("format"), FORMAT)
    return record["model"]

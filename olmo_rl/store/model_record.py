"""The file that tells which model a checkpoint's tensors belong to, and how it was computed."""

import json
import logging
from pathlib import Path
from typing import Any

from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.formats import Format

log = logging.getLogger(__name__)

FORMAT: Format[dict[str, Any]] = Format()
_NAME = "model.json"


def write_model_record(checkpoint: Path, model: dict[str, Any], precision: str) -> None:
    record = {"format": FORMAT.version, "model": model, "precision": precision}
    write_atomically(checkpoint / _NAME, json.dumps(record).encode())


def has_model_record(checkpoint: Path) -> bool:
    """Our checkpoints have one, and those of OLMo-core's own training have not."""
    return (checkpoint / _NAME).is_file()


def read_model_record(checkpoint: Path) -> dict[str, Any]:
    record = read_json(checkpoint / _NAME)
    return FORMAT.upgrade(checkpoint / _NAME, record.get("format"), record)["model"]


def recorded_precision(checkpoint: Path) -> str | None:
    """That which the learner computed in, if the checkpoint tells."""
    return read_json(checkpoint / _NAME).get("precision") if (checkpoint / _NAME).is_file() else None


def warn_of_another_precision(checkpoint: Path, precision: str, setting: str) -> None:
    """`setting` is the name under which the user chooses the precision."""
    saved = recorded_precision(checkpoint) or precision
    if saved != precision:
        log.warning(
            f"{checkpoint} was trained in {saved}, and this learner computes in {precision}, which changes what the "
            f"model says. To go on as before, set {setting}={saved}."
        )

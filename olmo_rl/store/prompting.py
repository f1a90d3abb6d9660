"""The file in a checkpoint or an export that tells how its model was prompted."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.formats import Format

PROMPTING_FILE = "prompting.json"
PROMPTING_KEYS = ("chat_template", "template_variables", "system_prompt", "add_bos", "date")
"""The settings of `PromptDatasetConfig` that decide how messages become tokens."""
FORMAT: Format[dict[str, Any]] = Format()


def write_prompting(folder: Path, prompting: Mapping[str, Any]) -> None:
    write_atomically(folder / PROMPTING_FILE, json.dumps({"format": FORMAT.version, **prompting}, indent=2).encode())


def read_prompting(folder: Path) -> dict[str, Any] | None:
    file = folder / PROMPTING_FILE
    if not file.is_file():
        return None
    record = read_json(file)
    record = FORMAT.upgrade(file, record.pop("format", None), record)
    return {key: record[key] for key in PROMPTING_KEYS if key in record}

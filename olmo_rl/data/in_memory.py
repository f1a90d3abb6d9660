"""Rows that a Python program holds. They are written to a file, since a config that is stored holds only values."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from olmo_rl.data.fields import as_json
from olmo_rl.data.prompts import PROMPT_COLUMNS
from olmo_rl.data.records import no_room_for_rows
from olmo_rl.data.sources import given_rows
from olmo_rl.store.cache import cached_folder


def as_path(source: Any) -> Any:
    """Rows in memory as a file's path. Anything else is left for the config to check."""
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    return _stored(source) if _is_rows(source) else source


def as_paths(sources: Any) -> Any:
    """The same for a list of sources. Rows in its place are its one source."""
    if _is_rows(sources):
        return [_stored(sources)]
    return [as_path(source) for source in sources] if isinstance(sources, list) else sources


def _is_rows(value: Any) -> bool:
    """Whether it is a list of dicts, a `datasets.Dataset`, a generator or a function."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(row, Mapping) and not _is_source(row) for row in value)
    return callable(value) or isinstance(value, Iterator) or hasattr(value, "features")


def _is_source(fields: Mapping[str, Any]) -> bool:
    """Whether a dict was meant as a `SourceConfig`."""
    return "path" in fields and not any(column in fields for column in PROMPT_COLUMNS)


def _stored(rows: Any) -> str:
    """The path of a file in the user's cache with these rows. The same rows always get the same path."""
    label = re.sub(r"\W", "", getattr(rows, "__name__", "")) or "rows"
    digest = hashlib.sha256(label.encode())
    lines = (json.dumps(as_json(record.fields)).encode() + b"\n" for record in given_rows(label, rows))
    with tempfile.TemporaryFile(buffering=0) as draft:
        for line in lines:
            digest.update(line)
            try:
                draft.write(line)
            except OSError as error:
                raise no_room_for_rows(error) from None

        def fill(folder: Path) -> None:
            draft.seek(0)
            with (folder / f"{label}.jsonl").open("wb") as file:
                shutil.copyfileobj(draft, file)

        return str(cached_folder(f"rows-v1/{digest.hexdigest()[:16]}", fill) / f"{label}.jsonl")

"""Telling whether settings, and the user's code that they name, have changed."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from olmo_rl.data.imports import is_import_path
from olmo_rl.store.path_fields import PathKind, map_paths


def settings_fingerprint(settings: Any) -> str:
    """Of a dataclass. A function counts by its name and its file's content, so a file may move, but not change.

    Values that are the default are left out, so a release that adds a setting changes no fingerprint.
    """
    described = _changed_values(map_paths(settings, _describe))
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=_as_json).encode()).hexdigest()[:16]


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("olmo_rl."):
        return _changed_values(value)
    # An object of the user's script, such as a closure. This hash covers its code and values, but no address.
    from datasets.fingerprint import Hasher

    try:
        return Hasher.hash(value)
    except Exception:  # Whoever copies it will say what is wrong.
        return type(value).__qualname__


def _changed_values(settings: Any) -> dict[str, Any]:
    changed = {}
    for field in dataclasses.fields(settings):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(settings, field.name)) != default:
            changed[field.name] = value
    return changed


def _describe(kind: PathKind, text: str) -> str:
    if kind != PathKind.FUNCTION or not is_import_path(text) or text.startswith("olmo_rl."):
        return text
    where, _, name = text.rpartition(":")
    with contextlib.suppress(ImportError, OSError, ValueError):  # Whoever loads it will say what is wrong.
        if not where.endswith(".py"):
            spec = importlib.util.find_spec(where)
            where = str(spec and spec.origin)
        return f"{hashlib.sha256(Path(where).expanduser().read_bytes()).hexdigest()}:{name}"
    return text

"""How a config's field declares that it may name a file, a folder or the user's code.

    chat_template: str | None = field(default=None, metadata=holds(PathKind.FILE, builtin=TEMPLATES))

A Beaker job carries what such fields name, and finds it nowhere else.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeVar

C = TypeVar("C")
_KEY = "olmo_rl.path"


class PathKind(enum.Enum):
    FILE = "file"
    """A file or a folder."""
    DATA = "data"
    """The same, or a dataset of the hub, or a FUNCTION that returns rows."""
    MODEL = "model"
    """A model's folder, or its name on the hub."""
    FUNCTION = "function"
    """`file.py:name` or `module:name`. Text of any other form is a built-in's name."""


class _Mark(NamedTuple):
    kind: PathKind
    builtin: Container[str]


def holds(kind: PathKind, *, builtin: Container[str] = ()) -> dict[str, Any]:
    """A field's metadata. It covers the field's text, or each text in its list or among its dict's values.

    A name in `builtin` never stands for a file, even if there is a file of that name.
    """
    return {_KEY: _Mark(kind, builtin)}


def map_paths(config: C, change: Callable[[PathKind, str], str]) -> C:
    """A copy of a config, with `change(kind, text)` in place of each text that a marked field holds, at any depth."""
    return _map(config, None, change)


def _map(value: Any, mark: _Mark | None, change: Callable[[PathKind, str], str]) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            if field.init:
                item = _map(getattr(value, field.name), field.metadata.get(_KEY), change)
                object.__setattr__(changed, field.name, item)  # The class may be frozen.
        return changed
    if isinstance(value, Mapping):
        return {name: _map(item, mark, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(item, mark, change) for item in value)
    if isinstance(value, str) and mark is not None and value not in mark.builtin:
        return change(mark.kind, value)
    return value

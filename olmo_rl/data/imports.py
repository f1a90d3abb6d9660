"""A user's own code, by the import path that a config gives. Nothing that a data file says is ever passed here."""

import functools
import importlib
import importlib.util
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from olmo_rl.errors import UsageError, suggest


def is_import_path(text: str) -> bool:
    """Whether it has the form "module:name" or "file.py:name"."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[A-Za-z_][\w.]*", text) is not None


def load_object(path: str) -> Any:
    where, _, name = path.rpartition(":")
    if where.endswith(".py"):
        module = _load_file(Path(where).expanduser().resolve())
    else:
        if "" not in sys.path:
            sys.path.append("")  # `python -m` looks in the working directory, but an installed command does not
        try:
            module = importlib.import_module(where)
        except ModuleNotFoundError as error:
            raise UsageError(f"Cannot import '{path}': {error}. Install it, or write file.py:{name}.") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{where} has no '{name}'. {suggest(name, public) if public else ''}") from None


def file_module_name(file: Path) -> str:
    """The name under which a file is imported: not its own, so that a file named math.py hides no module."""
    return f"{file.stem}_{zlib.crc32(bytes(file)):08x}"


def _load_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise UsageError(f"There is no file {file}.")
    name = file_module_name(file)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(file.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

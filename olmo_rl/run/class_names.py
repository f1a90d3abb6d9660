"""How a config file names a class or a function, so that the name outlives a move of one of our modules."""

import inspect
import sys
from pathlib import Path
from typing import Any

import olmo_rl
from olmo_rl.data.imports import file_module_name, is_import_path, load_object


def class_name(cls: type) -> str:
    """Our own classes go by their public names, and one from a `file.py:Name` by that file."""
    if getattr(olmo_rl, cls.__name__, None) is cls:
        return f"olmo_rl.{cls.__name__}"
    if file := _file_loaded_by_path(cls.__module__):
        return f"{file}:{cls.__qualname__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def function_name(function: Any) -> str:
    """A FUNCTION for a callable that a script put into a config. It has no address, so a resume sees no change.

    What no import can give back has <angle brackets> in its name, as lambdas and closures do in Python's own.
    """
    if hasattr(function, "__qualname__") and not inspect.ismethod(function):
        module, name = function.__module__, function.__qualname__
    else:
        cls = type(getattr(function, "__self__", function))
        module, name = cls.__module__, f"<{cls.__qualname__} object>"
    return f"{_file_loaded_by_path(module) or module}:{name}"


def _file_loaded_by_path(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file if file is not None and module == file_module_name(Path(file)) else None


def find_class(name: str) -> Any:
    """What `module.Name`, `module:Name` or `file.py:Name` stands for."""
    if is_import_path(name):
        return load_object(name)
    module, _, short_name = name.rpartition(".")
    # Release 0.1.0 wrote the module that defined each of our classes, and some of those have moved.
    if module.startswith("olmo_rl.") and hasattr(olmo_rl, short_name):
        return getattr(olmo_rl, short_name)
    return load_object(f"{module}:{short_name}")

"""The types of a config's fields, and the check that a config built in Python has values of those types.

The command line and config files are checked as they are decoded. A script could otherwise pass a mistyped choice, or
assign to a mistyped name, and train on with the default.
"""

import dataclasses
import enum
import functools
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from olmo_rl.errors import UsageError, suggest

_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def config_fields(cls: type) -> dict[str, Any]:
    """The public fields of a dataclass, with their type hints."""
    hints = _type_hints(cls)
    fields = {}
    for field in dataclasses.fields(cls):
        if field.init and not field.name.startswith("_"):
            fields[field.name] = hints[field.name]
    return fields


def union_options(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the hint alone."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)
    return (hint,)


def describe(hint: Any) -> str:
    """A type in the words of an error message."""
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(hint)))
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return "one of " + ", ".join(str(member.value) for member in origin)
    if origin in (list, tuple, Sequence):
        return "a list"
    if origin in (dict, Mapping) or dataclasses.is_dataclass(origin):
        return "a section of keys"
    return _DESCRIPTIONS.get(origin, f"a {getattr(origin, '__name__', origin)}")


def check_field_types(config: Any, section: str = "") -> None:
    """Refuses a value of the wrong type and an attribute that is no field, in this config and in ours within it."""
    prefix = f"{section}." if section else ""
    fields = config_fields(type(config))
    for name in vars(config):
        if name not in fields and not name.startswith("_") and not hasattr(type(config), name):
            raise UsageError(f"Unknown key '{prefix}{name}'. {suggest(name, fields)}")
    for name, hint in fields.items():
        value = getattr(config, name)
        if not _fits(value, hint):
            raise UsageError(_mismatch(prefix + name, value, hint))
        _check_sections(value, prefix + name)


def check_at_most(config: Any, prefix: str, **limits: int) -> None:
    """Refuses a size that can only be a slip, and that would use up the machine's memory or time before it failed."""
    for name, most in limits.items():
        if (value := getattr(config, name)) is not None and value > most:
            raise UsageError(f"{prefix}{name} must be at most {most:,}, not {value:,}.")


def _check_sections(value: Any, key: str) -> None:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("olmo_rl."):
        check_field_types(value, key)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            _check_sections(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_sections(item, f"{key}.{index}")


def _fits(value: Any, hint: Any) -> bool:
    options = union_options(hint)
    if len(options) > 1:
        return any(_fits(value, option) for option in options)
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Literal:
        return any(value == choice for choice in arguments)
    if origin is bool:
        return isinstance(value, numbers.Integral) and value in (0, 1)
    if origin is int:
        return isinstance(value, numbers.Real) and float(value).is_integer()
    if origin is float:
        return isinstance(value, numbers.Real)
    if origin is str:
        return isinstance(value, str | os.PathLike)
    if origin in (list, tuple, Sequence):
        # A bare string would be read letter by letter.
        return isinstance(value, list | tuple) and all(_fits(item, (*arguments, Any)[0]) for item in value)
    if origin in (dict, Mapping):
        return isinstance(value, Mapping) and all(_fits(item, (Any, *arguments)[-1]) for item in value.values())
    if origin is Any or not isinstance(origin, type) or getattr(origin, "_is_protocol", False):
        return True
    return isinstance(value, origin)


def _mismatch(key: str, value: Any, hint: Any) -> str:
    options = union_options(hint)
    wanted = []
    for option in options:
        if dataclasses.is_dataclass(option):
            wanted.append(f"a config of the class {typing.cast(type, option).__name__}")
        else:
            wanted.append(describe(option))
    message = f"{key} must be {' or '.join(wanted)}, not {value!r:.80}."
    for option in options:
        if typing.get_origin(option) is Literal and isinstance(value, str):
            return f"{message} {suggest(value, map(str, typing.get_args(option)))}"
    return message

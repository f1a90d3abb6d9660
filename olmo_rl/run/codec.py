"""Configs to and from plain data, guided by their type hints.

OLMo-core's own `from_dict` loses `None`, ignores an override of a registered type, and answers a mistyped key with a
traceback. Here, data is laid over an existing value, so a file or an override only names what it changes.
"""

import dataclasses
import enum
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import yaml
from olmo_core.config import Config, Registrable
from olmo_core.exceptions import OLMoConfigurationError

from olmo_rl.errors import UsageError, suggest
from olmo_rl.field_types import config_fields, describe, union_options
from olmo_rl.rewards.protocol import Verifier
from olmo_rl.run.class_names import class_name, find_class, function_name

CLASS_KEY = "_CLASS_"


class Typed(str):
    """Text from a command line: a string where the field takes one, and YAML otherwise."""


def encode(value: Any, hint: Any = Any) -> Any:
    """JSON-safe data. A dataclass is named only where the hint does not tell its class."""
    is_function = callable(value) and not isinstance(value, Config)  # A loss's config can be called too.
    if is_function or isinstance(value, Verifier):
        return function_name(value)
    if dataclasses.is_dataclass(value):
        cls = type(value)
        data = {name: encode(getattr(value, name), field_hint) for name, field_hint in config_fields(cls).items()}
        if isinstance(value, Registrable) and "registered_name" in vars(cls) and value.registered_name:
            return {"type": value.registered_name} | data
        return data if cls in union_options(hint) else {CLASS_KEY: class_name(cls)} | data
    inner = next((typing.get_args(option) for option in union_options(hint) if _is_container(option)), ()) or (Any,)
    if isinstance(value, Mapping):
        return {key: encode(item, inner[-1]) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [encode(item, inner[0]) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def decode(data: Any, hint: Any, key: str = "", base: Any = None) -> Any:
    """The value that `data` describes. What a mapping leaves out is taken from `base`, or else from the defaults."""
    options = union_options(hint)
    if isinstance(data, Typed):
        data = _parse_typed(data, options, key)
    if data is None and (type(None) in options or Any in options):
        return None
    for option in sorted(options, key=lambda option: (typing.get_origin(option) or option) is not type(data)):
        origin, args = typing.get_origin(option) or option, typing.get_args(option)
        if isinstance(data, Mapping) and dataclasses.is_dataclass(origin):
            return _decode_dataclass(dict(data), typing.cast(type, origin), key, base)
        if isinstance(data, Mapping) and origin in (dict, Mapping, Any):
            merged = dict(base) if isinstance(base, Mapping) and data else {}
            for name, item in data.items():
                merged[name] = decode(item, args[1] if args else Any, f"{key}.{name}", merged.get(name))
            return merged
        if origin in (list, tuple, Sequence) and data is not None:
            items = _decode_items(data, args[0] if args else Any, key, base)
            if origin is tuple and ... not in args and len(items) != len(args):
                raise UsageError(f"{key} takes {len(args)} values, not {len(items)}.")
            return tuple(items) if origin is tuple else items
        if (value := _decode_scalar(data, option)) is not None:
            return value
    raise UsageError(f"{key or 'The config'} must be {' or '.join(map(describe, options))}, not {data!r}.")


def _is_container(hint: Any) -> bool:
    return typing.get_origin(hint) in (list, tuple, dict, Sequence, Mapping)


def _parse_typed(text: Typed, options: tuple[Any, ...], key: str) -> Any:
    takes_more = any(_is_container(option) or dataclasses.is_dataclass(option) for option in options)
    if text in ("null", "None") and type(None) in options:
        return None
    if (takes_more and not text.startswith(("[", "{"))) or (str in options and len({*options} - {type(None)}) == 1):
        return str(text)
    try:
        return yaml.safe_load(str(text))
    except yaml.YAMLError as error:
        raise UsageError(f"The value of {key} is not valid YAML: {str(text)!r}.") from error


def _decode_scalar(data: Any, hint: Any) -> Any:
    """None if the data is not of this type."""
    if hint is Any or (type(data) is hint and hint is not float):
        return data
    if typing.get_origin(hint) is Literal:
        return next((choice for choice in typing.get_args(hint) if str(choice) == str(data)), None)
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return next((member for member in hint if member.value == data), None)
    if hint in (int, float) and type(data) in (int, float, str):
        try:
            number = float(data)  # YAML reads 1e-6 as text.
        except ValueError:
            return None
        return hint(number) if math.isfinite(number) and (hint is float or number.is_integer()) else None
    return str(data) if hint is str and type(data) is int else None


def _decode_items(data: Any, hint: Any, key: str, base: Any) -> list[Any]:
    if isinstance(data, Mapping) and data and all(str(index).isdigit() for index in data):
        items = list(base or [])
        for index, item in data.items():
            if int(index) >= len(items):
                raise UsageError(f"{key}.{index} does not exist: the list has {len(items)} items. Give a whole list.")
            items[int(index)] = decode(item, hint, f"{key}.{index}", items[int(index)])
        return items
    return [decode(item, hint, f"{key}.{i}") for i, item in enumerate(data if isinstance(data, list) else [data])]


def _decode_dataclass(data: dict[str, Any], declared: type, key: str, base: Any) -> Any:
    cls = _choose_class(data, declared, key, type(base) if isinstance(base, declared) else declared)
    hints = config_fields(cls)
    prefix = f"{key}." if key else ""
    values = {name: getattr(base, name) for name in hints if isinstance(base, declared) and hasattr(base, name)}
    factories = {f.name: f.default_factory for f in dataclasses.fields(cls) if callable(f.default_factory)}
    for name, item in data.items():
        if name not in hints:
            raise UsageError(f"Unknown key '{prefix}{name}'. {_suggest_key(str(name), cls, prefix)}")
        current = values[name] if name in values else factories[name]() if name in factories else None
        values[name] = decode(item, hints[name], prefix + name, current)
    for f in dataclasses.fields(cls):
        if f.name in hints and f.name not in {*values, *factories} and f.default is dataclasses.MISSING:
            raise UsageError(f"The config lacks '{prefix}{f.name}'.")
    try:
        return cls(**values)
    except (OLMoConfigurationError, TypeError) as error:
        raise UsageError(f"{key or 'The config'}: {error}") from error


def _choose_class(data: dict[str, Any], declared: type, key: str, default: type) -> type:
    if path := data.pop(CLASS_KEY, None):
        try:
            cls = find_class(str(path))
        except (ImportError, ValueError) as error:
            raise UsageError(f"{key or 'The config'}: cannot import the class '{path}' ({error}).") from error
        if not (isinstance(cls, type) and issubclass(cls, declared)):
            raise UsageError(f"{key or 'The config'}: '{path}' is not a {declared.__name__}.")
        if issubclass(cls, Registrable):
            data.pop("type", None)
        return cls
    if issubclass(declared, Registrable) and "type" in data:
        name, known = str(data.pop("type")), declared.get_registered_names()
        if name not in known:
            raise UsageError(f"{key}.type: there is no '{name}'. {suggest(name, known)}")
        return declared.get_registered_class(name)
    return default


def _suggest_key(name: str, cls: type, prefix: str) -> str:
    """A right name in the wrong section is as common as a typo."""
    paths = dict(key_paths(cls, prefix))
    elsewhere = [path for path in paths if path.endswith(f".{name}")]
    if elsewhere:
        return f"Did you mean {' or '.join(map(repr, sorted(elsewhere, key=len)[:2]))}?"
    return suggest(name, config_fields(cls)).replace("mean '", f"mean '{prefix}")


def key_paths(cls: type, prefix: str = "") -> list[tuple[str, type]]:
    """Every dotted key below a config class, with the class that declares it."""
    paths = []
    for name, hint in config_fields(cls).items():
        paths.append((prefix + name, cls))
        for option in union_options(hint):
            if isinstance(option, type) and dataclasses.is_dataclass(option):
                paths += key_paths(option, f"{prefix}{name}.")
    return paths

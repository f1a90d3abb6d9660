"""Which values cross between a test and a program as copies, and how.

A copy is built by the real class from plain parts. So whatever a subclass says about equality stays behind.
"""

import builtins
import collections
import importlib
from collections.abc import Callable
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def _one_list(value: Any) -> list[Any]:
    return [list(value)]


def _pairs(value: Any) -> list[Any]:
    return [list(value.keys()), list(value.values())]


def _attributes(names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names.split()]


# For each class, the arguments that build a value again. Names stand for the classes, most of which are not imported.
_PARTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.bool": lambda value: [value],
    "builtins.int": lambda value: [int.__int__(value)],
    "builtins.float": lambda value: [float.__float__(value)],
    "builtins.complex": lambda value: [complex.__complex__(value)],
    "builtins.str": lambda value: [str.__str__(value)],
    "builtins.bytes": lambda value: [bytes.__bytes__(value)],
    "builtins.bytearray": lambda value: [bytes(value)],
    "builtins.list": _one_list,
    "builtins.tuple": _one_list,
    "builtins.set": _one_list,
    "builtins.frozenset": _one_list,
    "builtins.dict": _pairs,
    "builtins.dict_keys": _one_list,
    "builtins.range": _attributes("start stop step"),
    "builtins.slice": _attributes("start stop step"),
    "collections.Counter": _pairs,
    "collections.OrderedDict": _pairs,
    "collections.defaultdict": lambda value: [value.default_factory, *_pairs(value)],
    "collections.deque": lambda value: [list(value), value.maxlen],
    "collections.namedtuple": lambda value: [type(value).__name__, list(value._fields), list(value)],
    "array.array": lambda value: [value.typecode, list(value)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _attributes("numerator denominator"),
    "datetime.date": _attributes("year month day"),
    "datetime.time": _attributes("hour minute second microsecond tzinfo"),
    "datetime.datetime": _attributes("year month day hour minute second microsecond tzinfo"),
    "datetime.timedelta": _attributes("days seconds microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "numpy.ndarray": lambda value: [value.tolist(), value.dtype.str, value.shape],
    "numpy.generic": lambda value: [value.item()],
}
# Where the class itself does not take those arguments.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "builtins.dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "builtins.dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "collections.Counter": lambda keys, values: collections.Counter(dict(zip(keys, values, strict=True))),
    "collections.OrderedDict": lambda keys, values: collections.OrderedDict(zip(keys, values, strict=True)),
    "collections.defaultdict": lambda factory, *pairs: collections.defaultdict(factory, zip(*pairs, strict=True)),
    "collections.namedtuple": lambda name, fields, items: collections.namedtuple(name, fields, rename=True)(*items),
    "numpy.ndarray": lambda items, dtype, shape: importlib.import_module("numpy").array(items, dtype).reshape(shape),
    "numpy.generic": lambda item: item,
}


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The name of the nearest class that can be copied and the value's parts, or None if there is no such class."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "collections.namedtuple", _PARTS["collections.namedtuple"](value)
    for cls in type(value).__mro__:
        if (name := f"{cls.__module__}.{cls.__name__}") in _PARTS:
            return name, _PARTS[name](value)
    return None


def put_together(name: str, parts: list[Any]) -> Any:
    return (_BUILDERS.get(name) or find_class(name))(*parts)


def class_name(cls: type) -> str | None:
    """The name by which the other side finds the same class, if it can."""
    name = f"{cls.__module__}.{cls.__name__}"
    return name if name in _PARTS or (cls.__module__ == "builtins" and issubclass(cls, Exception)) else None


def find_class(name: str) -> Any:
    """Only one that `class_name` gives: the name comes from the other side."""
    module, _, attribute = name.partition(".")
    if name in _PARTS:
        return getattr(importlib.import_module(module), attribute)
    found = getattr(builtins, attribute)
    if not (isinstance(found, type) and issubclass(found, Exception)):
        raise TypeError(f"{name} cannot be passed.")
    return found


def overwrite(original: Any, changed: Any) -> None:
    """Gives an argument the content that the other side left in its copy."""
    if isinstance(original, dict | set):
        original.clear()
        original.update(changed)
    elif isinstance(original, collections.deque):
        original.clear()
        original.extend(changed)
    elif isinstance(original, list | bytearray) or type(original).__name__ in ("ndarray", "array"):
        original[:] = changed

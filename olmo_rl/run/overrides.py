"""Changing a config by dotted keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from olmo_rl.errors import UsageError
from olmo_rl.run.codec import Typed, decode

C = TypeVar("C")


def override(config: C, changes: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> C:
    """A new config, with the value at each dotted key replaced."""
    nested: dict[str, Any] = {}
    for key, value in changes.items() if isinstance(changes, Mapping) else changes:
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            if not isinstance(place.setdefault(section, {}), dict):
                # This key reaches into a value that an earlier one replaced whole.
                config, nested = decode(nested, type(config), base=config), {}
                config = override(config, {key: value})
                break
            place = place[section]
        else:
            place[name] = value
    return decode(nested, type(config), base=config)


def parse_flags(flags: Sequence[str]) -> Iterator[tuple[str, Typed]]:
    """Reads `--a.b=value`, `--a.b value`, and a bare `--a.b` for true."""
    remaining = list(flags)
    while remaining:
        flag = remaining.pop(0)
        if not flag.startswith("--"):
            raise UsageError(f"Unexpected argument '{flag}'. Settings look like --data_loader.max_tokens=64.")
        key, equals, value = flag[2:].partition("=")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        yield key, Typed(value)

"""Reading a command line as open-instruct's parser would."""

import math
import re
from collections.abc import Sequence
from typing import Any

from olmo_rl.errors import UsageError, suggest
from olmo_rl.recipes.open_instruct.flags import DERIVED, DIRECT, NO_EFFECT, OTHER_NAMES, REFUSED

DEFAULTS = {name: default for name, (_, default) in DIRECT.items()} | DERIVED
REASONS = {name: reason for reason, names in NO_EFFECT.items() for name in names.split()}

_KNOWN = (*DEFAULTS, *REASONS, *OTHER_NAMES)
_REPEATABLE = ("cluster", "env", "secret")
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


def refused_feature(name: str) -> str | None:
    return next((feature for feature, pattern in REFUSED.items() if re.fullmatch(pattern, name)), None)


class Flags:
    """`flags[name]` is the typed value, or else open-instruct's default, or else None."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.given: dict[str, str] = {}
        """Each flag's current name, and how it was spelt."""
        self.refused: dict[str, str] = {}
        """Each flag that asks for a feature that is not here, and the feature."""
        self.command: list[str] = []
        """The words that start a program: those before the first flag, or after a bare `--`."""
        words: dict[str, list[str]] = {}
        values = self.command
        for argument in arguments:
            if argument == "--":
                values = self.command
            elif not argument.startswith("--"):
                values += [argument] if argument.strip() or values is not self.command else []
            elif values is self.command and values[-1:] == ["run"]:
                values.append(argument)  # As in `uv run --active`.
            else:
                spelt, equals, value = argument.partition("=")
                name, values = self._resolve(spelt)
                values += [value] if equals else []
                if name in _REPEATABLE:
                    values[:0] = words.get(name, [])
                words[name], self.given[name] = values, spelt
        self._values = {name: self._read(name, values) for name, values in words.items() if name in DEFAULTS}

    def __getitem__(self, name: str) -> Any:
        default = DEFAULTS[name]
        value = self._values.get(name)
        return None if value is None and isinstance(default, type) else default if value is None else value

    def _resolve(self, spelt: str) -> tuple[str, list[str]]:
        """The name, and the value that the spelling implies."""
        name = spelt[2:].replace("-", "_")
        if name in _KNOWN:
            return OTHER_NAMES.get(name, name), []
        if (positive := name.removeprefix("no_")) in _KNOWN:
            return OTHER_NAMES.get(positive, positive), ["false"]
        if feature := refused_feature(positive):
            self.refused[spelt] = feature
            return name, []
        if len(longer := {OTHER_NAMES.get(known, known) for known in _KNOWN if known.startswith(name)}) == 1:
            return longer.pop(), []
        hint = suggest(spelt, [f"--{known}" for known in _KNOWN])
        raise UsageError(
            f"{spelt} is not a known flag of open-instruct's GRPO. "
            + (hint if hint.startswith("Did") else "Remove it, and set what it stands for in the converted config.")
        )

    def _read(self, name: str, words: list[str]) -> Any:
        default = DEFAULTS[name]
        kind = default if isinstance(default, type) else type(default)
        if kind is list and (words or name == "dataset_mixer_eval_list"):
            return words
        if kind is bool and not words:
            return True
        if words == ["None"] and isinstance(default, type):
            return None
        try:
            (word,) = words
            value = _TRUTHS[word.lower()] if kind is bool else kind(word)
            if kind is not float or math.isfinite(value):
                return value
        except (KeyError, ValueError):
            pass
        wanted = {bool: "true or false", int: "one whole number", float: "one number", str: "one value"}
        raise UsageError(f"{self.given[name]} takes {wanted.get(kind, 'values')}, not '{' '.join(words)}'.")

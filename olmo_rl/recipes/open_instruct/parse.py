"""Reading a command line as open-instruct's parser would."""

import math
import re
from collections.abc import Sequence
from typing import Any

from olmo_rl.errors import suggest
from olmo_rl.recipes.open_instruct.flags import DERIVED, DIRECT, NO_EFFECT, OTHER_NAMES, REFUSED

DEFAULTS = {name: default for name, (_, default) in DIRECT.items()} | DERIVED
REASONS = {name: reason for reason, names in NO_EFFECT.items() for name in names.split()}

_KNOWN = (*DEFAULTS, *REASONS, *OTHER_NAMES)
_REPEATABLE = ("cluster", "env", "secret")
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)
_EXPECTED = {bool: "true or false", int: "one whole number", float: "one number", str: "one value", list: "values"}


def refusal(name: str) -> str | None:
    """Why a flag or verifier of this name cannot be converted, if it is known that it cannot."""
    for pattern, reason in REFUSED.items():
        if re.fullmatch(pattern, name):
            return reason
    return None


class Flags:
    """`flags[name]` is the typed value, or else open-instruct's default, or else None.

    Reading never fails. What is wrong is gathered in `problems`, so that the user hears of all of it at once.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.given: dict[str, str] = {}
        """Each flag's current name, and how it was spelt."""
        self.command: list[str] = []
        """The words that start a program: those before the first flag, or after a bare `--`."""
        self.problems: dict[str, list[str]] = {}
        """Each thing that is wrong, and the flags that it is wrong with."""
        self._values: dict[str, Any] = {}
        for name, words in self._split(arguments).items():
            if name in DEFAULTS:
                self._values[name] = self._read(name, words)

    def __getitem__(self, name: str) -> Any:
        value, default = self._values.get(name), DEFAULTS[name]
        if value is not None:
            return value
        return None if isinstance(default, type) else default

    def spelling(self, name: str) -> str:
        return self.given.get(name, f"--{name}")

    @property
    def is_for_beaker(self) -> bool:
        return "cluster" in self.given or any(word.endswith("mason.py") for word in self.command)

    def complain(self, spelt: str, problem: str) -> None:
        flags = self.problems.setdefault(problem, [])
        if spelt not in flags:
            flags.append(spelt)

    def _split(self, arguments: Sequence[str]) -> dict[str, list[str]]:
        """The words that follow each flag."""
        words: dict[str, list[str]] = {}
        current = self.command
        for argument in arguments:
            if argument == "--":
                current = self.command
            elif current is self.command and (not argument.startswith("--") or self._is_within_uv_options()):
                if argument.strip():
                    self.command.append(argument)
            elif not argument.startswith("--"):
                current.append(argument)
            else:
                spelt, equals, value = argument.partition("=")
                name, current = self._resolve(spelt)
                if equals:
                    current.append(value)
                if name in _REPEATABLE:
                    current[:0] = words.get(name, [])
                words[name], self.given[name] = current, spelt
        return words

    def _is_within_uv_options(self) -> bool:
        """As in `uv run --no-sync python mason.py`: the flags up to the script are uv's."""
        for word in reversed(self.command):
            if word.endswith(".py"):
                return False
            if word == "run":
                return True
        return False

    def _resolve(self, spelt: str) -> tuple[str, list[str]]:
        """The name, and the value that the spelling implies."""
        name = spelt[2:].replace("-", "_")
        positive = name.removeprefix("no_")
        if name in _KNOWN:
            return OTHER_NAMES.get(name, name), []
        if positive in _KNOWN:
            return OTHER_NAMES.get(positive, positive), ["false"]
        if reason := refusal(positive):
            self.complain(spelt, reason)
            return name, []
        # argparse takes the beginning of a name, if only one flag begins so.
        completions = {OTHER_NAMES.get(known, known) for known in _KNOWN if known.startswith(name)}
        if len(completions) == 1:
            return completions.pop(), []
        hint = suggest(spelt, [f"--{known}" for known in _KNOWN])
        advice = hint if hint.startswith("Did") else "Remove it, and set what it stands for in the converted config"
        self.complain(spelt, f"not a known flag of open-instruct's GRPO. {advice}")
        return name, []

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
        found = f"not '{' '.join(words)}'" if words else "but has none. Is a variable of the script unset?"
        self.complain(self.given[name], f"takes {_EXPECTED[kind]}, {found}")
        return None

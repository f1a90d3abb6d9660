"""Errors whose message is the whole story: the command line prints them with no traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class UsageError(ValueError):
    """A user's mistake. The message names the file, row or option, and the fix. Exit status 2."""


class RunError(RuntimeError):
    """A run cannot go on, for a cause that the message explains. Exit status 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all when none is near."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Fails with the install command when an optional dependency is absent."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{purpose} needs the '{extra}' extra. In a checkout of olmo-rl, run: "
            f"pip install -c constraints.txt -e '.[{extra}]'"
        )

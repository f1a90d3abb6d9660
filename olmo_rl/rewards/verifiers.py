"""The built-in verifiers, and finding a user's own by name."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from olmo_rl.data.imports import is_import_path, load_object
from olmo_rl.errors import UsageError, suggest
from olmo_rl.rewards.grading import exact, gsm8k, math, think_format

ENTRY_POINT_GROUP = "olmo_rl.verifiers"

BUILT_IN: dict[str, Callable[..., Any]] = {"math": math, "gsm8k": gsm8k, "exact": exact, "format": think_format}


def resolve(name: str, defined: Collection[str] = (), where: str = "") -> str:
    """The verifier that a row's name stands for: itself, or the one that begins it, as "math" does "math_aime_2025"."""
    known = {*BUILT_IN, *defined}
    if name.lower() in known:
        return name.lower()
    starts = [option for option in known if re.fullmatch(re.escape(option) + r"[_/ -][^:]*", name.lower())]
    if starts:
        return max(starts, key=len)
    raise UsageError(
        f"{where and where + ': '}there is no verifier '{name}'. {suggest(name, known)} Set `verifier` (--verifier) to "
        "use another for all rows, or define this name under the reward's `verifiers` (--define NAME=file.py:function)."
    )


def import_path(implementation: str) -> str:
    """Where a verifier's code is, given that or the name of an installed entry point. Imports none of it."""
    if implementation in BUILT_IN or is_import_path(implementation):
        return implementation
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    if implementation not in installed:
        raise UsageError(
            f"The verifier '{implementation}' is not module:function, file.py:function, a built-in one or an entry "
            f"point in the group {ENTRY_POINT_GROUP}. {suggest(implementation, [*BUILT_IN, *installed])}"
        )
    return installed[implementation]


def load(implementation: str) -> tuple[Callable[..., Any], set[str]]:
    """A verifier, and which of the optional arguments it asks for. A class is instantiated with no arguments."""
    function: Any = BUILT_IN.get(implementation) or load_object(import_path(implementation))
    function = function() if inspect.isclass(function) else function
    try:
        signature = inspect.signature(function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        extras = {name for name in ("truncated", "messages") if takes_any or name in signature.parameters}
        signature.bind("", "", **dict.fromkeys(extras))
    except TypeError as error:
        raise UsageError(
            f"The verifier {implementation} must take (completion, ground_truth) and, if it wants them, `truncated` "
            f"and `messages`: {error}."
        ) from None
    return function, extras

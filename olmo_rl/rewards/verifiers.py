"""Finding a verifier by the name that a row or a config gives."""

import re
from collections.abc import Collection

from olmo_rl.data.imports import is_import_path
from olmo_rl.errors import UsageError, suggest
from olmo_rl.rewards.built_in import BUILT_IN

ENTRY_POINT_GROUP = "olmo_rl.verifiers"


def resolve(name: str, defined: Collection[str] = (), where: str = "") -> str:
    """The verifier that a row's name stands for: itself, or the one that begins it, as "math" does "math_aime_2025"."""
    known = [*defined, *BUILT_IN]
    if name.lower() in known:
        return name.lower()
    # The longest wins, whatever separates its words, so that neither code_stdio_hard nor code-stdio becomes code.
    words = _words(name)
    beginnings = [option for option in known if words[: len(_words(option))] == _words(option)]
    if beginnings and ":" not in name:
        return max(beginnings, key=len)
    raise UsageError(
        f"{where and where + ': '}there is no verifier '{name}'. {suggest(name, known)} Set `verifier` (--verifier) to "
        "use another for all rows, or define this name under the reward's `verifiers` (--define NAME=file.py:function)."
    )


def _words(name: str) -> list[str]:
    return re.split(r"[_/ -]", name.lower())


def was_object(implementation: object) -> bool:
    """Whether it is what a stored config has in place of a script's own function, a lambda, a closure or an object."""
    return isinstance(implementation, str) and re.search(r"^__main__:|:[^/]*<[^/]*>", implementation) is not None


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

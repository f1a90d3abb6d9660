"""A function or small class that a config chooses: one of ours by name, or the user's own by FUNCTION."""

import inspect
import json
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from olmo_rl.data.imports import is_import_path, load_object
from olmo_rl.errors import RunError, UsageError, suggest


def check_choice(key: str, choice: object, built_in: Mapping[str, Any]) -> None:
    """Refuses a typo, and loads nothing."""
    if callable(choice) or (isinstance(choice, str) and (choice in built_in or is_import_path(choice))):
        return
    raise UsageError(f"{key}: there is no '{choice}'. {suggest(str(choice), built_in)} Your own is file.py:name.")


class Plugin:
    """The chosen code, with its settings bound.

    A function gets the settings as keywords at each call. A class gets them once, when it is built, and its instance
    is called. An instance with `state_dict` and `load_state_dict` is saved with each checkpoint.
    """

    def __init__(
        self,
        key: str,
        choice: str | Callable[..., Any],
        built_in: Mapping[str, Any],
        *,
        arguments: tuple[str, ...],
        settings: Mapping[str, Any],
        settings_key: str,
        offered: Mapping[str, Any] | None = None,
    ) -> None:
        """`arguments` names what each call passes. Each of `offered` is a setting too, for code that names it."""
        check_choice(key, choice, built_in)
        self._label = f"{key} ({getattr(choice, '__name__', choice)})"
        self.name = str(getattr(choice, "__name__", choice if isinstance(choice, str) else type(choice).__name__))
        self.name = self.name.rpartition(":")[2]  # Without its file, which may move.
        self.is_built_in = isinstance(choice, str) and choice in built_in
        code: Any = choice
        if isinstance(choice, str):
            code = built_in[choice] if self.is_built_in else self._guarded(load_object, choice)
        if not callable(code):
            raise UsageError(f"{self._label} is a {type(code).__name__}, not a function or a class.")
        self.source_checksum = None if self.is_built_in else _source_checksum(code)
        """Of the file that holds the user's code, as it was loaded."""

        is_class = inspect.isclass(code)
        parameters = list(inspect.signature(code).parameters.values())[0 if is_class else len(arguments) :]
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            for name in settings.keys() - names:
                hint = suggest(name, names) if names else "It has none."
                raise UsageError(f"{settings_key}.{name}: {self._label} has no such setting. {hint}")
        self.settings = {name: value for name, value in (offered or {}).items() if name in names}
        self.settings |= {name: _as_number(value) for name, value in settings.items()}

        self._function = self._guarded(code, **self.settings) if is_class else code
        self._keywords = {} if is_class else self.settings
        try:
            self.signature = inspect.signature(self._function)
            self.signature.bind(*arguments, **self._keywords)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self._label} cannot be called with ({', '.join(arguments)}) and {settings_key}: {error}."
            ) from None
        if hasattr(self._function, "state_dict") != hasattr(self._function, "load_state_dict"):
            raise UsageError(f"{self._label} needs both state_dict and load_state_dict, or neither.")
        self.state()  # State that cannot be saved is found now, and not at the first checkpoint.

    def __call__(self, *arguments: Any) -> Any:
        return self._guarded(self._function, *arguments, **self._keywords)

    def mistake(self, text: str) -> UsageError:
        """An error about what the code returned."""
        return UsageError(f"{self._label} {text}")

    def state(self) -> Any:
        """A copy, as JSON data; None if it keeps no state."""
        if not hasattr(self._function, "state_dict"):
            return None
        state = self._guarded(self._function.state_dict)
        try:
            return json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            raise self.mistake(f"has a state_dict that is not JSON: {error}. Use lists and numbers.") from None

    def load_state(self, state: Any) -> None:
        if state is not None and hasattr(self._function, "load_state_dict"):
            self._guarded(self._function.load_state_dict, state)

    def _guarded(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """An exception in the user's code is their mistake, and is told with their line and not our traceback."""
        try:
            return function(*arguments, **keywords)
        except (UsageError, RunError):
            raise
        except Exception as error:
            if self.is_built_in:
                raise
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [f for f in frames if "site-packages" not in f.filename and "olmo_rl" not in f.filename]
            place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
            raise self.mistake(f"raised {type(error).__name__}{place}: {error}") from error


def _source_checksum(code: Any) -> int | None:
    defined = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    try:
        return zlib.crc32(Path(inspect.getfile(defined)).read_bytes())
    except (TypeError, OSError):
        return None  # It was typed into a notebook, say.


def _as_number(value: Any) -> Any:
    """YAML reads 3e-4 as text."""
    if isinstance(value, str) and value[-1:].isdigit() and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            pass
    return value

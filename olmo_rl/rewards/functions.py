"""A verifier's code inside a worker process: loading it, giving it what it asks for, and reading what it returns."""

import inspect
import math
import pickle
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from olmo_rl.data.imports import load_object
from olmo_rl.errors import UsageError
from olmo_rl.rewards.built_in import TEXT
from olmo_rl.rewards.protocol import ABSTAINED, Attempt, Fault, Score, Unusable, Verdict, Verifier

Shipped = str | bytes
"""How code reaches a worker: as a built-in's name, an import path, or a pickled object."""

_OWN_ARGUMENTS = ("truncated", "messages")


class Description(NamedTuple):
    """What the scorer must know of code that only the workers import."""

    is_async: bool
    needed_columns: list[str]


class Function:
    """Calls a plain function with the parts of an attempt that its parameters name."""

    def __init__(self, name: str, function: Callable[..., Any], is_built_in: bool = False) -> None:
        self.function = function
        self._is_built_in = is_built_in
        try:
            signature = inspect.signature(function)
            positional = signature.bind_partial("", "").arguments
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The verifier {name} must take (completion, ground_truth) and, if it wants them, `truncated`, "
                f"`messages` and columns by their names: {error}."
            ) from None
        self._positional_names = list(positional)
        self._takes_all = False
        self._wanted: list[str] = []
        self.needed_columns: list[str] = []
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_all = True
            elif parameter.name not in positional and parameter.kind is not parameter.VAR_POSITIONAL:
                self._wanted.append(parameter.name)
                if parameter.default is parameter.empty and parameter.name not in (*_OWN_ARGUMENTS, "ground_truth"):
                    self.needed_columns.append(parameter.name)

    def __call__(self, attempt: Attempt) -> Any:
        text = attempt.tagged_completion if self._is_built_in else attempt.completion
        offered = {**attempt.columns, "truncated": attempt.truncated, "messages": attempt.messages}
        if "ground_truth" in self._wanted:
            offered["ground_truth"] = attempt.ground_truth
        keywords = {}
        for name, value in offered.items():
            if name in self._wanted or (self._takes_all and name not in self._positional_names):
                keywords[name] = value
        return self.function(text, self._second_argument(attempt), **keywords)

    def _second_argument(self, attempt: Attempt) -> Any:
        """The ground truth, unless the parameter is named after a column."""
        name = self._positional_names[-1]
        if name == "ground_truth" or name not in attempt.columns:
            return attempt.ground_truth
        from olmo_rl.data.rows import ANSWER_COLUMNS

        # In f(completion, answer), the name is only another word for the ground truth.
        if name in ANSWER_COLUMNS and not self.needed_columns and attempt.ground_truth is not None:
            return attempt.ground_truth
        return attempt.columns[name]


def load(name: str, shipped: Shipped) -> Function | Verifier:
    """A class is instantiated with no arguments."""
    if isinstance(shipped, bytes):
        found = pickle.loads(shipped)
    elif shipped in TEXT:
        return Function(name, load_object(TEXT[shipped].function), is_built_in=True)
    else:
        found = load_object(shipped)
    if inspect.isclass(found):
        found = found()
    if not isinstance(found, Verifier):
        return Function(name, found)
    if type(found).verify is Verifier.verify or not all(
        map(inspect.iscoroutinefunction, (found.start, found.verify, found.close))
    ):
        raise UsageError(
            f"The verifier {name} needs `async def verify(self, attempt)`; `start` and `close` are async too."
        )
    return found


def describe(loaded: Function | Verifier) -> Description:
    if isinstance(loaded, Verifier):
        return Description(True, [])
    is_async = any(map(inspect.iscoroutinefunction, (loaded.function, type(loaded.function).__call__)))
    return Description(is_async, loaded.needed_columns)


def explain_load_error(name: str, error: Exception) -> str:
    cause = str(error) if isinstance(error, UsageError) else "".join(traceback.format_exception(error))
    return f"The verifier '{name}' did not load. {cause}"


def as_verdict(returned: Any, loaded: Function | Verifier) -> Verdict:
    """A number or a bool is the score. A mapping names parts, and its "reward", or else their sum, is the score."""
    if returned is None:
        return ABSTAINED
    if isinstance(returned, Fault):
        return Fault(str(returned.reason), returned.kind if returned.kind in ("timeout", "crash") else "error")
    try:
        if isinstance(returned, Score):
            correct = None if returned.correct is None else bool(returned.correct)
            return Score(_number(returned.value), _parts(returned.parts), correct)
        if isinstance(returned, Mapping) and returned:
            if returned.get("reward", 0) is None:
                return ABSTAINED
            parts = _parts(returned)
            value = parts.pop("reward") if "reward" in parts else _number(sum(parts.values()))
            return Score(value, parts)
        return Score(_number(returned))
    except (TypeError, ValueError, OverflowError, AttributeError):
        return Unusable(f"{_place(loaded)}It returned {returned!r:.80}, not a finite number or named ones.")


def _number(value: Any) -> float:
    if isinstance(value, str | bytes) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _parts(parts: Mapping[Any, Any]) -> dict[str, float]:
    return {str(name): _number(value) for name, value in parts.items()}


def _place(loaded: Function | Verifier) -> str:
    """Where the code is, as a traceback would say it."""
    function: Any = loaded.verify if isinstance(loaded, Verifier) else loaded.function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f'File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}\n' if code else ""

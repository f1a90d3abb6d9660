"""From a row's ground truth to the checks that it asks for. What cannot be checked is a `ValueError` that says why."""

import ast
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from olmo_rl.errors import suggest
from olmo_rl.rewards.ifeval import constraints, training_constraints, tulu

Check = Callable[[str], bool]

CONSTRAINTS = constraints.BY_ID | training_constraints.BY_ID


def read_constraints(ground_truth: Any) -> list[Check]:
    checks = []
    for record in _records(ground_truth):
        ids = record.get("instruction_id", record.get("instruction_id_list"))
        if ids is None:
            hint = " Rows with a func_name are for ifeval_old." if "func_name" in record else ""
            raise ValueError(f"it has no instruction_id.{hint}")
        ids, arguments = _as_list(ids), record.get("kwargs")
        arguments = [None] * len(ids) if arguments is None else _as_list(arguments)
        if len(ids) != len(arguments):
            raise ValueError(f"it has {len(ids)} in instruction_id, but {len(arguments)} in kwargs.")
        checks += [_bind(CONSTRAINTS, name, each) for name, each in zip(ids, arguments, strict=True)]
    if not checks:
        raise ValueError("it names no constraint.")
    return checks


def read_tulu_constraints(ground_truth: Any) -> list[Check]:
    checks = []
    for record in _records(ground_truth):
        arguments = dict(record)
        if "func_name" not in arguments:
            hint = " Rows with an instruction_id are for ifeval." if "instruction_id" in record else ""
            raise ValueError(f"it has no func_name.{hint}")
        checks.append(_bind(tulu.BY_NAME, arguments.pop("func_name"), arguments))
    if not checks:
        raise ValueError("it names no constraint.")
    return checks


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _records(value: Any) -> list[Mapping[str, Any]]:
    """Published rows hold a record, a list of them, or either as JSON or as a Python literal, one inside the other."""
    if isinstance(value, Mapping):
        return [value]
    if isinstance(value, list | tuple):
        return [record for each in value for record in _records(each)]
    if isinstance(value, str):
        return _records(_parse(value))
    raise ValueError(f"{value!r:.80} is not a record of constraints.")


def _parse(source: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(source.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"{source!r:.80} is neither JSON nor a Python literal.")


@functools.cache
def _parameters(function: Callable[..., bool]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(function).parameters.items())[1:])


def _bind(known: Mapping[str, Callable[..., bool]], name: Any, arguments: Any) -> Check:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"there is no constraint {name!r:.80}. {suggest(str(name), known)}")
    if not isinstance(arguments, Mapping | None):
        raise ValueError(f"the arguments of {name} must be a mapping, not {arguments!r:.80}.")
    # In a table every row has every key, and those that it does not use are null.
    given = {key: value for key, value in (arguments or {}).items() if value is not None}
    parameters = _parameters(known[name])
    if unknown := [str(key) for key in given if key not in parameters]:
        raise ValueError(f"{name} does not take {', '.join(unknown)}. It takes {', '.join(parameters) or 'nothing'}.")
    values = {}
    for key, parameter in parameters.items():
        if key in given:
            (read,) = parameter.annotation.__metadata__
            try:
                values[key] = read(given[key])
            except ValueError as expected:
                raise ValueError(f"the {key} of {name} must be {expected}, not {given[key]!r:.80}.") from None
        elif parameter.default is parameter.empty:
            raise ValueError(f"{name} needs the argument {key}.")
    if "n_end" in values and not values["n_start"] <= min(values["n_end"], len(values["prompt_to_repeat"]) - 1):
        raise ValueError(f"the span of {name}, {values['n_start']} to {values['n_end']}, holds none of its prompt.")
    return functools.partial(known[name], **values)

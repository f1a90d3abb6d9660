"""Published benchmarks: their short names, and the layouts of those that have no prompt and answer as they are."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from olmo_rl.data.fields import as_json, structured
from olmo_rl.data.records import Record
from olmo_rl.errors import UsageError


class Benchmark(NamedTuple):
    repository: str
    subset: str | None = None
    verifier: str | None = None


BENCHMARKS = {
    "aime2024": Benchmark("HuggingFaceH4/aime_2024"),
    "aime2025": Benchmark("MathArena/aime_2025"),
    "brumo2025": Benchmark("MathArena/brumo_2025"),
    "math500": Benchmark("HuggingFaceH4/MATH-500"),
    "gsm8k": Benchmark("openai/gsm8k", "main", "gsm8k"),
    "humaneval": Benchmark("openai/openai_humaneval"),
    "mbpp": Benchmark("google-research-datasets/mbpp", "full"),
    "ifeval": Benchmark("google/IFEval"),
}


class Layout(NamedTuple):
    name: str
    columns: tuple[str, ...]
    """Those by which it is known."""
    verifier: str
    convert: Callable[[Record], dict[str, Any]]
    """Gives the `messages` and the `ground_truth`, and any other column that the verifier reads."""
    optional: tuple[str, ...] = ()
    """Columns that are read where a row has them."""


def layout_of(record: Record) -> Layout | None:
    if "ground_truth" in record.fields:
        return None
    for layout in _LAYOUTS:
        if record.fields.keys() >= set(layout.columns):
            return layout
    return None


def _humaneval(record: Record) -> dict[str, Any]:
    stub = _text(record, "prompt")
    request = "Complete this Python function. Reply with the whole function, in one fenced code block."
    return {
        "messages": f"{request}\n\n```python\n{stub.strip()}\n```",
        "ground_truth": [f"{_text(record, 'test')}\ncheck({_text(record, 'entry_point')})"],
        # The stub's imports and helper functions are there even if the reply leaves them out.
        "code_prefix": stub,
    }


def _mbpp(record: Record) -> dict[str, Any]:
    fields = record.fields
    task = _text(record, "text" if "text" in fields else "prompt")
    tests = _list(record, "test_list", str)
    given = [*(structured(fields.get("test_imports")) or ()), fields.get("test_setup_code")]
    setup = [code for code in given if isinstance(code, str) and code not in ("", "[]")]
    # Only the tests tell what the function is called, so the benchmark shows them.
    request = "Your code must pass these tests. Reply with one fenced block of Python."
    return {
        "messages": "\n".join([task, "", request, "", *tests]),
        "ground_truth": ["\n".join([*setup, test]) for test in tests],
    }


def _ifeval(record: Record) -> dict[str, Any]:
    # A table gives every constraint every argument, as null where it has none.
    arguments = [
        {name: value for name, value in (given or {}).items() if value is not None}
        for given in _list(record, "kwargs", dict | None)
    ]
    constraints = {"instruction_id": _list(record, "instruction_id_list", str), "kwargs": arguments}
    return {"messages": _text(record, "prompt"), "ground_truth": json.dumps([constraints], sort_keys=True)}


def _text(record: Record, column: str) -> str:
    value = record.fields.get(column)
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{record.where}: '{column}' must be text, but it is {value!r:.60}.")
    return value


def _list(record: Record, column: str, kind: Any) -> list[Any]:
    value = as_json(record.fields[column], in_table=True)
    if not isinstance(value, list) or not value or not all(isinstance(item, kind) for item in value):
        raise UsageError(f"{record.where}: '{column}' is not a list as the benchmark has it, but {value!r:.60}.")
    return value


_LAYOUTS = (
    Layout("HumanEval", ("prompt", "test", "entry_point"), "code", _humaneval),
    Layout("MBPP", ("test_list", "text"), "code", _mbpp, ("test_setup_code", "test_imports")),
    Layout("MBPP", ("test_list", "prompt"), "code", _mbpp, ("test_setup_code", "test_imports")),
    Layout("IFEval", ("prompt", "instruction_id_list", "kwargs"), "ifeval", _ifeval),
)

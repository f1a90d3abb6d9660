"""A row's tests, from any of open-instruct's encodings, and whether a program printed what a test expects."""

import base64
import io
import json
import pickle
import re
import zlib
from decimal import Decimal
from typing import Any, NoReturn

_MAX_UNPACKED_BYTES = 512 << 20
_MAX_WRAPPINGS = 5
# No leading zeros, since 0101 is more likely a string of bits than the number 101.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"its tests are a pickle that names {module}.{name}, and only plain data is loaded.")


def read_tests(kind: str, ground_truth: Any) -> list[Any]:
    """For `code`, Python statements. For `code_stdio`, dicts of `input` and `output` text. Raises ValueError."""
    tests = _unwrap(ground_truth)
    if isinstance(tests, dict) and "inputs" in tests and "outputs" in tests and "fn_name" not in tests:
        inputs, outputs = tests["inputs"], tests["outputs"]
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            tests = [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]
    if not isinstance(tests, list | tuple) or not tests:
        raise ValueError(f"its ground truth must be a list of tests, but it is {tests!r:.60}.")
    for number, test in enumerate(tests, 1):
        if kind == "code" and not (isinstance(test, str) and test.strip()):
            hint = " Tests with an input and an output are for code_stdio." if isinstance(test, dict) else ""
            raise ValueError(f"its test {number} must be Python code, such as an assert, not {test!r:.60}.{hint}")
        if kind == "code_stdio" and not (isinstance(test, dict) and "input" in test and "output" in test):
            hint = " Asserts are for the verifier `code`." if isinstance(test, str) else ""
            raise ValueError(f"its test {number} must have an `input` and an `output`, not be {test!r:.60}.{hint}")
    if kind == "code":
        return list(tests)
    return [{"input": _as_text(test["input"]), "output": _as_text(test["output"])} for test in tests]


def _unwrap(value: Any) -> Any:
    """A list may be inside JSON text, a compressed pickle, or a list of one, in any order."""
    for _ in range(_MAX_WRAPPINGS):
        inner = value[0] if isinstance(value, list) and len(value) == 1 else value
        if inner is value or not isinstance(inner, list):
            inner = _decode(inner)
        if inner is None:
            break
        value = inner
    return value


def _decode(text: Any) -> Any:
    """None unless it is JSON text or a compressed pickle."""
    if not isinstance(text, str):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        unpacker = zlib.decompressobj()
        data = unpacker.decompress(base64.b64decode("".join(text.split()), validate=True), _MAX_UNPACKED_BYTES)
    except (ValueError, zlib.error):
        return None
    if unpacker.unconsumed_tail:
        raise ValueError(f"its tests unpack to more than {_MAX_UNPACKED_BYTES >> 20} MiB.")
    try:
        return _PlainData(io.BytesIO(data)).load()
    except ValueError:
        raise
    except Exception as error:  # A damaged pickle may raise almost anything.
        raise ValueError(f"its tests are a damaged pickle ({error}).") from None


def _as_text(value: Any) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"a test's input and output must be text or a list of lines, not {value!r:.60}.")
    return "\n".join(map(str, lines))


def same_output(printed: str, expected: str) -> bool:
    """Line by line, without white space at the ends. Lines of numbers are compared by exact value: 1.0 is 1."""
    printed_lines, expected_lines = printed.strip().split("\n"), expected.strip().split("\n")
    return len(printed_lines) == len(expected_lines) and all(map(_same_line, printed_lines, expected_lines))


def _same_line(printed: str, expected: str) -> bool:
    if printed.strip() == expected.strip():
        return True
    given, wanted = printed.split(), expected.split()
    if len(given) != len(wanted) or not all(map(_NUMBER.fullmatch, given + wanted)):
        return False
    return list(map(Decimal, given)) == list(map(Decimal, wanted))

"""Ai2's published Dolci rows: a dialogue as one text, lists of one element, and often no verifier's name."""

import base64
import pickletools
import re
import zlib
from collections.abc import Mapping
from typing import Any

from olmo_rl.data.fields import find, is_blank, structured
from olmo_rl.data.records import Record, warn_once

_ROLE = re.compile(r"(?:\A|\n)(system|user|assistant): ")
_MAY_FOLLOW = {None: ("system", "user"), "system": ("user",), "user": ("assistant",), "assistant": ("user",)}
_BASE64_OF_ZLIB = re.compile(r"e[AFJN][A-Za-z0-9+/]{8,}={0,2}")
_UNPACKED_BYTES = 64 * 1024**2


def dialogue_of(record: Record) -> list[dict[str, str]] | None:
    """The messages of a `prompt` that open-instruct made by joining "role: content" lines, if it is one."""
    text = find(record, ["prompt"])[1]
    if not isinstance(text, str) or not text.startswith(("user: ", "system: ")):
        return None
    if find(record, ["ground_truth"])[0] is None:
        return None
    text, halves = re.subn("[\ud800-\udfff]", "\ufffd", text)
    if halves:
        warn_once(record.where, "surrogate", "the prompt holds half a character, which is read as U+FFFD.")
    turns: list[re.Match[str]] = []
    for match in _ROLE.finditer(text):
        # A line such as "user: alice" inside a user's own message is part of it.
        if match[1] in _MAY_FOLLOW[turns[-1][1] if turns else None]:
            turns.append(match)
    ends = [turn.start() for turn in turns[1:]] + [len(text)]
    return [{"role": turn[1], "content": text[turn.end() : end]} for turn, end in zip(turns, ends, strict=True)]


def only_element(truth: Any) -> Any:
    """The value in a list of one. Any other value is unchanged."""
    each = structured(truth)
    return each[0] if isinstance(each, list) and len(each) == 1 else truth


def unwrapped(truth: Any, verifier: str) -> Any:
    """A code, instruction or judge verifier's ground truth, out of the list of one that may hold it."""
    inner = only_element(truth)
    if verifier.startswith("general-quality"):
        return inner
    # A list of one test, or of one set of constraints, is itself the ground truth.
    if verifier in ("code", "code_stdio") and _kind_of_tests(inner):
        return inner
    if verifier in ("ifeval", "ifeval_old") and isinstance(truth, list) and isinstance(inner, str | list):
        return inner
    return truth


def verifier_by_type(truth: Any) -> str | None:
    """The verifier that a ground truth can only be for: by its tests' type, or by its constraints."""
    inner = only_element(truth)
    if isinstance(inner, str | Mapping | list):
        start = str(inner)[:2000]
        if re.match(r"""[\[\s"']*\{""", start):
            if re.search(r"""["']instruction_id\\?["']""", start):
                return "ifeval"
            if re.search(r"""["']func_name\\?["']""", start):
                return "ifeval_old"
    return _kind_of_tests(inner) or _kind_of_tests(truth)


def judge_for(truth: Any, source: str) -> str | None:
    """The judge for a Dolci row that names no verifier, if its reference is none, or prose rather than a value."""
    reference = only_element(truth)
    if is_blank(reference):
        return "general-quality"
    if "general" in source.lower():
        return "general-quality_ref"
    if not isinstance(reference, str) or "\\boxed" in reference or "####" in reference:
        return None
    return "general-quality_ref" if re.search(r"([^\W\d]{2,}[,.]? ){4}", reference) else None


def _kind_of_tests(tests: Any) -> str | None:
    if isinstance(tests, str) and _BASE64_OF_ZLIB.fullmatch(tests):
        return _kind_of_pickled_tests(tests)
    tests = structured(tests)
    if not isinstance(tests, list) or not tests:
        return None
    if isinstance(tests[0], Mapping) and {"input", "output"} <= tests[0].keys():
        return "code_stdio"
    if isinstance(tests[0], str) and any("assert" in str(test) for test in tests):
        return "code"
    return None


def _kind_of_pickled_tests(text: str) -> str | None:
    """Reads the pickle's opcodes up to its first string, and runs none of them."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _UNPACKED_BYTES)
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in ("EMPTY_DICT", "DICT"):
                return "code_stdio"
            if isinstance(argument, str):  # the first test, or all of them as JSON
                return "code_stdio" if re.match(r"\s*\[\s*\{", argument) else "code"
    except (ValueError, zlib.error):
        pass
    return None

"""The types of a constraint's arguments. Each carries the function that checks a row's value, and tidies it."""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from olmo_rl.rewards.ifeval.text import known_languages

_RELATIONS = {"less than": operator.lt, "at least": operator.ge}


def _count(value: Any, least: int = 0) -> int:
    # A table with missing values stores its integers as floats.
    is_whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < least:
        raise ValueError(f"a whole number, {least} or more")
    return int(value)


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some text")
    return value


def _phrases(value: Any) -> list[str]:
    if not isinstance(value, list) or not value or not all(isinstance(each, str) and each.strip() for each in value):
        raise ValueError("a list of words or phrases")
    return [each.strip() for each in value]


def _character(value: Any) -> str:
    if not isinstance(value, str) or len(value.strip()) != 1:
        raise ValueError("one character")
    return value.strip()


def _language(value: Any) -> str:
    code = str(value).lower().partition("-")[0]
    if code not in known_languages():
        raise ValueError(f"one of {', '.join(sorted(known_languages()))}")
    return code


def _relation(value: Any) -> Callable[[int, int], bool]:
    if not isinstance(value, str) or value not in _RELATIONS:
        raise ValueError("'less than' or 'at least'")
    return _RELATIONS[value]


def _quantifier(value: Any) -> str:
    if value not in ("at least", "around", "at most"):
        raise ValueError("'at least', 'around' or 'at most'")
    return value


Count = Annotated[int, _count]
Position = Annotated[int, lambda value: _count(value, least=1)]
Text = Annotated[str, _text]
Phrase = Annotated[str, lambda value: _text(value).strip()]
Phrases = Annotated[list[str], _phrases]
Character = Annotated[str, _character]
Language = Annotated[str, _language]
Relation = Annotated[Callable[[int, int], bool], _relation]
Quantifier = Annotated[str, _quantifier]
Unused = Annotated[object, lambda value: value]
"""What rows carry although the instruction does not mention it."""

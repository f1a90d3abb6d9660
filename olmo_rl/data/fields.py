"""One field of a record: finding it by any of its names, and reading it as text, as messages or as JSON."""

import ast
import functools
import json
import math
import numbers
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from olmo_rl.data.records import Record, column_key, warn_once
from olmo_rl.errors import UsageError

Messages = tuple[Mapping[str, str], ...]

LOST_BACKSLASH = re.compile(
    r"\x08|\x0c"
    r"|\t(ext[a-z]{0,4}|imes|frac|binom|heta|an|anh|au|ilde|riangle)(?![a-z]| ?=)"
    r"|\r(ight|ho|angle|floor|ceil|m\b|brace|vert)"
    r"|\n(eq|otin|abla|leq|geq|mid(?! ?[=(])|eg)(?![a-zA-Z_])(?! ?=)"
)
"""What JSON makes of LaTeX whose backslashes were not doubled: `\\times` is a tab and "imes"."""

_ROLES = {"human": "user", "gpt": "assistant"}
_INVISIBLE = re.compile("[\x00\x1b\xa0]")
_UTF8_READ_AS_WINDOWS = re.compile("[ÂÃ][\xa0-\xbf—]|â[€ˆ‰]")


@functools.lru_cache(maxsize=512)
def _candidates(names: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """Each key that these columns may hold, with the column's own name and the key within that column, if any."""
    by_key = {column_key(name): name for name in reversed(names)}
    found = []
    for key in keys:
        outer, _, inner = key.partition(".")
        if key in by_key:
            found.append((key, by_key[key], ""))
        elif inner and outer in by_key:
            found.append((key, by_key[outer], inner))
    return found


def find(record: Record, keys: Sequence[str]) -> tuple[str | None, Any]:
    """The first of these columns that the record has, and its value. A dot reaches into an object."""
    for key, name, inner in _candidates(tuple(record.fields), tuple(keys)):
        if not inner:
            return key, record.fields[name]
        nested = structured(record.fields[name])
        if isinstance(nested, Mapping):
            found, value = find(Record(record.where, dict(nested)), [inner])
            if found:
                return key, value
    return None, None


def missing(record: Record, keys: Sequence[str], what: str, fix: str = "") -> UsageError:
    return UsageError(
        f"{record.where}: no {what}. Looked for a column named {', '.join(keys)}; "
        f"the row has {', '.join(f'{name!r:.40}' for name in list(record.fields)[:20]) or 'none'}.{fix}"
    )


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return not math.isfinite(value)
    return value is None or (isinstance(value, list) and not value)


def structured(value: Any) -> Any:
    """A list or an object that a table's cell holds as JSON, or as Python prints it. Other values are unchanged."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*[{"']|\{\s*["'])""", value):
        return _literal(value)
    return value


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes, as escapes that Python lacks
                value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if not isinstance(value, set):  # {1, 2} is more likely mathematics than Python
            return value
    return text


def as_json(value: Any, *, in_table: bool = False) -> Any:
    """A column's value in JSON's types. A table's cell stays text, unless it holds a list or an object."""
    if in_table and isinstance(value, str) and value.startswith(("[", "{")):
        value = _literal(value)
    if value is None or isinstance(value, str | int):
        return value
    return _DECODER.decode(_ENCODER.encode(value))


def from_numpy(value: Any) -> Any:
    """For `json.dumps`: NumPy's numbers and arrays as Python's. A float32 gives the shortest decimal that is it."""
    if not hasattr(value, "dtype"):
        raise TypeError(type(value).__name__)
    if value.ndim:
        return list(value)
    plain = value.item()
    return float(str(value)) if isinstance(plain, float) and isinstance(value, numbers.Real) else plain


def _value_or_text(value: Any) -> Any:
    try:
        return from_numpy(value)
    except TypeError:
        return str(value)


_ENCODER = json.JSONEncoder(default=_value_or_text, skipkeys=True)
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # JSON has no NaN.


def as_messages(where: str, column: str, value: Any, role: str = "user", *, strip: bool = True) -> Messages:
    """A conversation, from a list of messages or from the text of one message in this role."""
    parsed = structured(value)
    if isinstance(parsed, list | tuple) and parsed and all(isinstance(m, Mapping) for m in parsed):
        return tuple(_message(where, message) for message in parsed)
    if is_blank(value):
        raise UsageError(f"{where}: '{column}' is empty. Fill it in, or remove the row.")
    if not isinstance(value, str) or re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value):
        raise UsageError(f"{where}: '{column}' must be text or a list of messages, but it is {value!r:.60}.")
    _warn_of_lost_backslash(where, value)
    return ({"role": role, "content": clean_text(where, value.strip() if strip else value)},)


def _message(where: str, message: Mapping[str, Any]) -> dict[str, str]:
    speaker = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(speaker, str) or not isinstance(content, str):
        raise UsageError(f"{where}: each message needs a 'role' and a text 'content', unlike {message!r:.80}.")
    _warn_of_lost_backslash(where, content)
    speaker = speaker.strip().lower()
    return {"role": _ROLES.get(speaker, speaker), "content": clean_text(where, content)}


def _warn_of_lost_backslash(where: str, text: str) -> None:
    # No refusal: published sets hold such prompts (644 in DAPO-Math-17k), and their users cannot mend them.
    if lost := LOST_BACKSLASH.search(text):
        near = text[lost.start() : lost.end() + 8]
        warn_once(where, "backslash", f"the text has lost a backslash at {near!r}. In JSON, write \\\\frac, \\\\times.")


def clean_text(where: str, text: str) -> str:
    """With accents composed, as tokenizers expect them."""
    if invisible := _INVISIBLE.search(text):
        name = unicodedata.name(invisible[0], "control character").lower()
        warn_once(where, "invisible", f"the text holds a {name}, {ascii(invisible[0])}. Such characters are kept.")
    if text.isascii():
        return text
    if half := re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{where}: the text holds half a character, {ascii(half[0])}. Remove it.")
    if garbled := _UTF8_READ_AS_WINDOWS.search(text):
        warn_once(where, "garbled", f"{garbled[0]!r} looks like UTF-8 read as Windows-1252. Check the file's encoding.")
    return unicodedata.normalize("NFC", text)

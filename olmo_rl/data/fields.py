"""One field of a record: finding it by any of its names, and reading it as messages or as a reference answer."""

import ast
import functools
import json
import logging
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from olmo_rl.data.files import Record, column_key
from olmo_rl.errors import UsageError

log = logging.getLogger(__name__)

Messages = tuple[Mapping[str, str], ...]

_ROLES = {"human": "user", "gpt": "assistant"}
# "2e-1" may be algebra, so an exponent counts only as spreadsheets and programs write it.
_NUMBER = re.compile(r"[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(E[+-]?\d{1,3}|e[+-]\d{2,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?(\d[\d.\s]*,\d+|\d{1,3}(\.\d{3}){2,}|\d{1,3}(\s\d{3})+)")
_PLACEHOLDER = re.compile(r"(?i)nan|null|#?n/a|#[a-z/0]+[!?]")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: "-", 0xA0: " ", 0x202F: " "}
_INVISIBLE = re.compile("[\x00\x08\x1b\xa0]")
_warned: set[tuple[str, str]] = set()


@functools.lru_cache(maxsize=64)
def _by_key(names: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in reversed(names)}


def find(record: Record, keys: Sequence[str]) -> tuple[str | None, Any]:
    """The first of these columns that the record has, and its value. A dot reaches into an object."""
    names = _by_key(tuple(record.fields))
    for key in keys:
        if key in names:
            return key, record.fields[names[key]]
        outer, dot, inner = key.partition(".")
        if dot and outer in names and isinstance(nested := structured(record.fields[names[outer]]), Mapping):
            found, value = find(Record(record.where, dict(nested)), [inner])
            if found:
                return key, value
    return None, None


def missing(record: Record, keys: Sequence[str], what: str, fix: str = "") -> UsageError:
    return UsageError(
        f"{record.where}: no {what}. Looked for a column named {', '.join(keys)}; "
        f"the row has {', '.join(f'{name!r:.40}' for name in list(record.fields)[:20]) or 'none'}.{fix}"
    )


def structured(value: Any) -> Any:
    """A list or an object that a table's cell holds as JSON, or as Python prints it. Other values are unchanged."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*[{"']|\{\s*["'])""", value):
        return _literal(value)
    return value


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if not isinstance(value, set):  # {1, 2} is more likely mathematics than Python
            return value
    return text


def as_json(value: Any, *, in_table: bool = False) -> Any:
    """A column's value in JSON's types. A table's cell stays text, unless it holds a list or an object."""
    if isinstance(value, str):
        return as_json(_literal(value)) if in_table and value.startswith(("[", "{")) else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return as_json(value.tolist())
    return str(value)


def as_messages(where: str, column: str, value: Any, role: str = "user", *, strip: bool = True) -> Messages:
    """A conversation, from a list of messages or from the text of one message in this role."""
    parsed = structured(value)
    if not (isinstance(parsed, list | tuple) and parsed and all(isinstance(item, Mapping) for item in parsed)):
        if is_blank(value):
            raise UsageError(f"{where}: '{column}' is empty. Fill it in, or remove the row.")
        if not isinstance(value, str) or re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value):
            raise UsageError(f"{where}: '{column}' must be text or a list of messages, but it is {value!r:.60}.")
        return ({"role": role, "content": _text(where, value.strip() if strip else value)},)
    messages = []
    for message in parsed:
        speaker, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(speaker, str) or not isinstance(content, str):
            raise UsageError(f"{where}: each message needs a 'role' and a text 'content', unlike {message!r:.80}.")
        speaker = speaker.strip().lower()
        messages.append({"role": _ROLES.get(speaker, speaker), "content": _text(where, content)})
    return tuple(messages)


def _text(where: str, text: str) -> str:
    if invisible := _INVISIBLE.search(text):
        name = unicodedata.name(invisible[0], "control character").lower()
        _warn_once(where, "invisible", f"the text holds a {name}, {ascii(invisible[0])}. Such characters are kept.")
    if text.isascii():
        return text
    if half := re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{where}: the text holds half a character, {ascii(half[0])}. Remove it.")
    return unicodedata.normalize("NFC", text)


def _warn_once(where: str, kind: str, message: str) -> None:
    if (key := (where.rpartition(", ")[0], kind)) not in _warned:
        _warned.add(key)
        log.warning("%s (and perhaps later rows): %s", where, message)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and not math.isfinite(value))


def as_answer(record: Record, value: Any, *, numeric: bool) -> str:
    """A reference answer as text. If `numeric`, every spelling of a number gives the same text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if is_blank(value):
        raise UsageError(f"{record.where}: the answer is missing ({value!r}). Fill it in, or remove the row.")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return _plain(Decimal(str(value)))
    if not isinstance(value, str):
        raise UsageError(f"{record.where}: the answer must be one text or number, but it is {value!r:.60}.")
    text = _text(record.where, value).strip()
    if not numeric:
        return text
    if re.search(r"(^|\s)####", text):  # GSM8K: a worked solution, then the answer
        text = text.rpartition("####")[2]
    text = text.translate(_FULL_WIDTH).strip()
    if not text or _PLACEHOLDER.fullmatch(text):
        raise UsageError(f"{record.where}: the answer is missing ({value!r:.60}). Fill it in, or remove the row.")
    if re.search("[\x08\x0c]|\t(ext|imes|frac|heta|an)|\right", value):
        raise UsageError(f"{record.where}: the answer {value!r:.60} has lost a backslash. In JSON, write \\\\frac.")
    if len(text) > 300 and "\\boxed" not in text:
        _warn_once(
            record.where, "long", "the answer looks like a worked solution with no box, which nothing can match."
        )
    if record.delimiter and _DECIMAL_COMMA.fullmatch(text):
        advice = "Write a number with a decimal point and no thousands marks (1234.5), and a list with spaces (2, 5)."
        if record.delimiter == ";":  # as spreadsheets save a file where 2.5 is written 2,5
            raise UsageError(f"{record.where}: in a file with semicolons, the answer {text!r} is ambiguous. {advice}")
        if not _NUMBER.fullmatch(text):
            _warn_once(record.where, "comma", f"the answer {text!r} is not read as having a decimal comma. {advice}")
    return _plain(Decimal(text.replace(",", ""))) if _NUMBER.fullmatch(text) else text


def _plain(number: Decimal) -> str:
    text = f"{number:f}"
    return "0" if not number else text.rstrip("0").rstrip(".") if "." in text else text

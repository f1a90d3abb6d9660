"""A record's prompt, as messages: from one column, or put together from several."""

import string
from collections.abc import Sequence
from typing import Any

from olmo_rl.data.dolci import dialogue_of
from olmo_rl.data.fields import Messages, as_json, as_messages, find, is_blank, missing
from olmo_rl.data.records import Record, column_key, warn_once
from olmo_rl.errors import UsageError

PROMPT_COLUMNS = ("messages", "prompt", "problem", "question", "query", "instruction", "input")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_CONTEXT_COLUMNS = ("context", "passage", "article", "story", "document", "paragraph", "background", "premise", "table")
_CHOICE_COLUMNS = ("choices", "options", "answer_choices")
_FIX = " Name the column with prompt_column (--prompt-column)."


def find_prompt(record: Record, keys: Sequence[str]) -> tuple[str | None, Any]:
    """As `find`, but Alpaca's `instruction` and `input` are one prompt."""
    key, value = find(record, keys)
    if key == "messages" and value is None:  # In a table of mixed sources, the others' columns are null.
        other_key, other = find_prompt(record, [other for other in keys if other != key])
        if other_key is not None:
            return other_key, other
    if key == "instruction" and "input" in keys:
        extra = find(record, ["input"])[1]
        if not is_blank(extra):
            return "instruction+input", extra if is_blank(value) else f"{value}\n\n{extra}"
    return key, value


def read_prompt(record: Record, column: str | None) -> tuple[str, Messages]:
    """The column that was read, and the prompt. `column` may join several, as in "context+question"."""
    keys = [column_key(column)] if column else PROMPT_COLUMNS
    key, value = find_prompt(record, keys)
    if key is None and column and "+" in column:
        parts = [column_key(part) for part in column.split("+")]
        key, value = "+".join(parts), _joined(record, parts)
    if key is None:
        raise missing(record, keys, "prompt", _FIX)
    if key == "prompt":
        value = dialogue_of(record) or value
    messages = as_messages(record.where, key, value)
    while messages and messages[-1]["role"] == "assistant":  # a reference solution
        messages = messages[:-1]
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UsageError(f"{record.where}: '{key}' has no message from the user. Add one, or remove the row.")
    if not column and isinstance(value, str):
        _warn_of_parts_left_out(record, key, value)
    return key, messages


def _joined(record: Record, keys: list[str]) -> list[dict[str, str]]:
    messages, paragraphs = [], []
    for key in keys:
        found, value = find(record, [key])
        if found is None:
            raise missing(record, [key], "part of the prompt", _FIX)
        if is_blank(value):
            continue
        if key in _SYSTEM_COLUMNS:
            messages.append({"role": "system", "content": str(value).strip()})
        else:
            paragraphs.append(_paragraph(key, as_json(value, in_table=bool(record.delimiter))))
    return [*messages, {"role": "user", "content": "\n\n".join(paragraphs)}]


def _paragraph(key: str, value: Any) -> str:
    """A list gets a line for each item, and choices their letters."""
    if isinstance(value, dict) and all(isinstance(value.get(name), list) for name in ("label", "text")):
        value = dict(zip(value["label"], value["text"], strict=False))  # ARC's layout
    if isinstance(value, list) and key in _CHOICE_COLUMNS and len(value) <= len(string.ascii_uppercase):
        value = dict(zip(string.ascii_uppercase, value, strict=False))
    if isinstance(value, dict):
        return "\n".join(f"{label}. {item}" for label, item in value.items())
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return str(value).strip()


def _warn_of_parts_left_out(record: Record, key: str, prompt: str) -> None:
    def left_out(columns: Sequence[str]) -> list[str]:
        found, value = find(record, columns)
        if found is None or is_blank(value):
            return []
        pieces = value if isinstance(value, list) else [value]
        return [] if all(str(piece).strip() in prompt for piece in pieces) else [found]

    parts = [*left_out(_SYSTEM_COLUMNS), *left_out(_CONTEXT_COLUMNS), key, *left_out(_CHOICE_COLUMNS)]
    if len(parts) > 1:
        others = ", ".join(f"'{part}'" for part in parts if part != key)
        warn_once(
            record.where,
            "parts",
            f"the prompt is '{key}' alone, without {others}. To put them together, set prompt_column "
            f"(--prompt-column) to {'+'.join(parts)}. To leave them out, set it to {key}.",
        )

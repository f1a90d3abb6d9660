"""Problems, from records in open-instruct's layout, verl's, or plain columns."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from olmo_rl.data.fields import Messages, as_answer, as_json, as_messages, find, is_blank, missing, structured
from olmo_rl.data.files import Record, column_key
from olmo_rl.data.sources import benchmark_of, read_source, source_label
from olmo_rl.errors import UsageError

PROMPT_COLUMNS = ("messages", "prompt", "problem", "question", "query", "instruction", "input")
ANSWER_COLUMNS = (
    "ground_truth",
    "reward_model.ground_truth",
    "final_answer",
    "expected_answer",
    "answer",
    "gt",
    "target",
    "label",
    "solution",
)
ID_COLUMNS = ("id", "unique_id", "uid", "uuid", "task_id", "problem_id", "custom_id", "key", "problem_idx", "idx")
# open-instruct's names may be longer than the verifier's own, such as math_aime_2025.
_NEEDS_ANSWER = re.compile(r"(math|gsm8k|exact)($|[_/ -])(?!.*:)")


class Row(NamedTuple):
    id: str
    """The row's number in its source and a checksum of its problem: the same in any format, under any file name."""
    messages: Messages
    ground_truth: Any
    verifiers: tuple[str, ...]
    source: str
    where: str
    columns: dict[str, Any]
    """The record's columns as JSON values, but for `messages` and `ground_truth`, which are above."""
    row_id: str | None
    """The record's own id."""


def read_rows(
    source: str,
    *,
    split: str | None = None,
    subset: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    verifier: str | Sequence[str] | None = None,
    evaluation: bool = False,
) -> Iterator[Row]:
    """Every problem of a source, in order. A row that is not one is an error."""
    prompt_keys = (column_key(prompt_column),) if prompt_column else PROMPT_COLUMNS
    answer_keys = (column_key(answer_column),) if answer_column else ANSWER_COLUMNS
    if not verifier and (benchmark := benchmark_of(source)):
        verifier = benchmark.verifier
    label = source_label(source)
    columns = {key.partition(".")[0] for key in (*prompt_keys, *answer_keys)} | {*answer_keys}
    records = read_source(source, columns, split=split, subset=subset, evaluation=evaluation)
    for number, record in enumerate(records, 1):
        messages = _prompt(record, prompt_keys)
        answer_key, answer = find(record, answer_keys)
        # In other layouts than open-instruct's, a column named "dataset" is only a label.
        named = verifier or find(record, ("verifier", "dataset") if answer_key == "ground_truth" else ("verifier",))[1]
        verifiers = verifier_names(record.where, named)
        if answer_key is None and (answer_column or needs_answer(verifiers)):
            raise missing(record, answer_keys, "answer", " Name the column with answer_column (--answer-column).")
        truth = ground_truth(record, answer, verifiers)
        try:
            checksum = zlib.crc32(json.dumps([messages, truth], sort_keys=True).encode())
        except TypeError:
            raise UsageError(f"{record.where}: the answer must be a JSON value, but it is {truth!r:.60}.") from None
        origin = str(find(record, ("data_source",))[1] or label)
        own_id = find(record, ID_COLUMNS)[1]
        yield Row(
            id=f"{number}-{checksum:08x}",
            messages=messages,
            ground_truth=truth,
            verifiers=verifiers,
            source=origin,
            where=record.where,
            columns=_columns(record),
            row_id=None if is_blank(own_id) else str(own_id),
        )


def _columns(record: Record) -> dict[str, Any]:
    columns = {}
    for name, value in record.fields.items():
        if column_key(name) not in ("messages", "ground_truth"):
            columns[str(name)] = as_json(value, in_table=bool(record.delimiter))
    return columns


def find_prompt(record: Record, keys: Sequence[str]) -> tuple[str | None, Any]:
    """As `find`, but Alpaca's `instruction` and `input` are one prompt."""
    key, value = find(record, keys)
    if key == "instruction" and "input" in keys and not is_blank(extra := find(record, ("input",))[1]):
        return key, extra if is_blank(value) else f"{value}\n\n{extra}"
    return key, value


def _prompt(record: Record, keys: Sequence[str]) -> Messages:
    key, value = find_prompt(record, keys)
    if key is None:
        raise missing(record, keys, "prompt", " Name the column with prompt_column (--prompt-column).")
    messages = as_messages(record.where, key, value)
    while messages and messages[-1]["role"] == "assistant":  # a reference solution
        messages = messages[:-1]
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UsageError(f"{record.where}: '{key}' has no message from the user. Add one, or remove the row.")
    return messages


def verifier_names(where: str, value: Any) -> tuple[str, ...]:
    """A name or a list of names, in lower case; "math" if there is none."""
    if is_blank(value):
        return ("math",)
    names = structured(value)
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UsageError(f"{where}: the verifier must be a name or a list of names, but it is {value!r:.60}.")
    return tuple(name.strip().lower() for name in names)


def needs_answer(verifiers: Sequence[str]) -> bool:
    return any(map(_NEEDS_ANSWER.match, verifiers))


def ground_truth(record: Record, value: Any, verifiers: Sequence[str]) -> Any:
    """The answer in the form that its verifiers compare. A user's own verifier gets it as the file has it."""
    if len(verifiers) > 1 and isinstance(each := structured(value), list) and len(each) == len(verifiers):
        return [ground_truth(record, item, [name]) for item, name in zip(each, verifiers, strict=True)]
    kinds = {match[1] for match in map(_NEEDS_ANSWER.match, verifiers) if match}
    if not kinds:
        return value
    answer = as_answer(record, value, numeric="exact" not in kinds)
    if "gsm8k" in kinds and not re.fullmatch(r"-?\$?-?[\d.,]*\d(/\d+)?%?", answer):
        raise UsageError(f"{record.where}: the gsm8k verifier compares numbers, but the answer is {answer!r:.60}.")
    return answer

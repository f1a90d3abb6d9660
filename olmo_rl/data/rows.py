"""Problems, from records in open-instruct's layout, verl's, a benchmark's, or plain columns."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from olmo_rl.data import dolci
from olmo_rl.data.answers import as_answer
from olmo_rl.data.benchmarks import layout_of
from olmo_rl.data.fields import Messages, as_json, find, from_numpy, is_blank, missing, structured
from olmo_rl.data.prompts import PROMPT_COLUMNS as PROMPT_COLUMNS
from olmo_rl.data.prompts import find_prompt as find_prompt
from olmo_rl.data.prompts import read_prompt
from olmo_rl.data.records import Record, column_key
from olmo_rl.data.sources import Source, benchmark_of, source_label
from olmo_rl.errors import UsageError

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
# Two are fields of `Row` itself. The others are another tokenizer's ids, and would be most of what a run stores.
_NOT_KEPT = ("messages", "ground_truth", "input_ids", "input_ids_prompt", "attention_mask")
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


class Grading(NamedTuple):
    """How a record's completions are graded."""

    verifiers: tuple[str, ...]
    ground_truth: Any
    answer_column: str | None
    verifier_column: str | None


def read_rows(
    source: str,
    *,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    verifier: str | Sequence[str] | None = None,
    evaluation: bool = False,
) -> Iterator[Row]:
    """Every problem of a source, in order. A row that is not one is an error."""
    if not verifier and (benchmark := benchmark_of(source)):
        verifier = benchmark.verifier
    label = source_label(source)
    header = _header_names(prompt_column, answer_column)
    records = Source(source, header, split=split, subset=subset, encoding=encoding, evaluation=evaluation)
    seen_columns: set[tuple[str, ...]] = set()
    for number, original in enumerate(records, 1):
        record = original if answer_column else in_common_layout(original, verifier)
        prompt_key, messages = read_prompt(record, prompt_column)
        if not answer_column and tuple(record.fields) not in seen_columns:
            seen_columns.add(tuple(record.fields))
            _refuse_two_answers(record, verifier)
        grading = read_grading(record, verifier, answer_column, label)
        problem = json.dumps([messages, grading.ground_truth], sort_keys=True)

        id_key, own_id = find(record, ID_COLUMNS)
        label_key, own_label = find(record, ["data_source"])
        used = {"prompt": prompt_key, "answer": grading.answer_column, "verifier": grading.verifier_column}
        note = "" if grading.verifier_column else f"graded by {', '.join(grading.verifiers)}"
        if record is not original and (layout := layout_of(original)):
            read = [column for column in (*layout.columns, *layout.optional) if column in original.fields]
            used, note = {f"{layout.name}'s problems": "+".join(read)}, f"graded by {layout.verifier}"
        records.report(original, used | {"id": id_key, "source": label_key}, note)
        yield Row(
            id=f"{number}-{zlib.crc32(problem.encode()):08x}",
            messages=messages,
            ground_truth=grading.ground_truth,
            verifiers=grading.verifiers,
            source=str(own_label or label),
            where=record.where,
            columns=record_columns(record),
            row_id=None if is_blank(own_id) else str(own_id),
        )


def in_common_layout(record: Record, verifier: str | Sequence[str] | None) -> Record:
    """A HumanEval, MBPP or IFEval record with `messages`, `ground_truth` and `verifier`, unless another grades it."""
    layout = layout_of(record)
    if layout is None:
        return record
    named = verifier or find(record, ["verifier"])[1]
    if not is_blank(named) and layout.verifier not in verifier_names(record.where, named):
        return record
    return record._replace(fields={"verifier": layout.verifier} | record.fields | layout.convert(record))


def read_grading(
    record: Record, verifier: str | Sequence[str] | None = None, answer_column: str | None = None, source: str = ""
) -> Grading:
    """`verifier` takes the place of the record's own. With neither, the type of the ground truth decides."""
    answer_keys = (column_key(answer_column),) if answer_column else ANSWER_COLUMNS
    answer_key, answer = find(record, answer_keys)
    # In other layouts than open-instruct's, a column named "dataset" is only a label.
    is_open_instruct = answer_key == "ground_truth"
    verifier_key, named = find(record, ["verifier", "dataset"] if is_open_instruct else ["verifier"])
    is_dolci = is_open_instruct and dolci.dialogue_of(record) is not None
    is_parallel = is_dolci and isinstance(structured(named), list)
    if verifier or is_blank(named):
        verifier_key, named = None, verifier
    if not named and is_open_instruct:
        named = dolci.verifier_by_type(answer) or (dolci.judge_for(answer, source) if is_dolci else None)
    verifiers = verifier_names(record.where, named)

    if answer_key is None and (answer_column or needs_answer(verifiers)):
        raise missing(record, answer_keys, "answer", " Name the column with answer_column (--answer-column).")
    if is_parallel and len(verifiers) == 1 and verifiers[0] not in ("code", "code_stdio"):
        answer = dolci.only_element(answer)
    return Grading(verifiers, ground_truth(record, answer, verifiers), answer_key, verifier_key)


def record_columns(record: Record) -> dict[str, Any]:
    """What verifiers and environments can ask for by name."""
    columns = {}
    for name, value in record.fields.items():
        if column_key(name) not in _NOT_KEPT and not (name == "labels" and "input_ids" in record.fields):
            columns[str(name)] = as_json(value, in_table=bool(record.delimiter))
    return columns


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
        try:
            value = json.loads(json.dumps(value, default=from_numpy))
        except TypeError:
            raise UsageError(f"{record.where}: the answer must be a JSON value, but it is {value!r:.60}.") from None
        return dolci.unwrapped(value, verifiers[0])
    answer = as_answer(record, value, numeric="exact" not in kinds)
    if "gsm8k" in kinds and not re.fullmatch(r"-?\$?-?[\d.,]*\d(/\d+)?%?", answer):
        raise UsageError(f"{record.where}: the gsm8k verifier compares numbers, but the answer is {answer!r:.60}.")
    return answer


def _header_names(prompt_column: str | None, answer_column: str | None) -> set[str]:
    """The names of which a table's header has some."""
    prompts = [prompt_column, *prompt_column.split("+")] if prompt_column else PROMPT_COLUMNS
    answers = [answer_column] if answer_column else ANSWER_COLUMNS
    keys = {column_key(name) for name in (*prompts, *answers)}
    return keys | {key.partition(".")[0] for key in keys}


def _refuse_two_answers(record: Record, verifier: str | Sequence[str] | None) -> None:
    """A `label` or a `target` may be a topic or a class. Beside a solution, it is the answer only if they agree."""
    key, value = find(record, ANSWER_COLUMNS)
    solution = find(record, ["solution"])[1]
    if key not in ("label", "target") or is_blank(solution):
        return
    if not needs_answer(verifier_names(record.where, verifier or find(record, ["verifier"])[1])):
        return
    conclusion = str(solution).rpartition("\\boxed")[2]
    if not re.search(rf"(?<![\w.]){re.escape(str(value).strip())}(?!\w)", conclusion[-200:]):
        raise UsageError(
            f"{record.where}: either '{key}' ({value!r:.40}) or 'solution' ({solution!r:.40}) may be the answer. "
            "Name the right one with answer_column (--answer-column)."
        )

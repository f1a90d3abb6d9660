import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.data import text
from olmo_rl.data.files import read_file
from olmo_rl.data.rows import read_rows
from olmo_rl.data.text import MAX_ROW_SIZE, read_text
from olmo_rl.errors import UsageError

PROBLEMS = [('Café: 5², or\n"5; squared"?', "25"), ("Half of 5?", "2.5"), ("Seven tens?", "70")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PROBLEMS]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows=PROBLEMS, header=("question", "answer"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def parquet(records):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out)
    return out.getvalue()


def answered(*answers):
    return [record | {"answer": answer} for record, answer in zip(RECORDS, answers, strict=True)]


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(str(tmp_path / name), **options))

    return load


TEXT_FORMATS = {
    "a.jsonl": jsonl(RECORDS),
    "a.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
}
SAVED = {
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16-be with no mark": lambda content: content.encode("utf-16-be"),
    "windows-1252": lambda content: content.encode("cp1252"),
    "utf-32": lambda content: content.encode("utf-32"),
    "gzipped utf-16": lambda content: gzip.compress(content.encode("utf-16")),
    "blank lines": lambda content: f"\n \n{content}\n\n  \n".encode(),
    "capitals": lambda content: content.replace("question", "Question").replace("answer", "ANSWER ").encode(),
    "separate accents": lambda content: content.replace("é", "e\u0301").encode(),
}
OTHER_FILES = {
    "a.parquet": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "floats.parquet": parquet(answered(25.0, 2.5, 70.0)),
    "mixed.jsonl": jsonl(answered("025", 2.5, 70.0)),
    "spelt.jsonl": jsonl(answered("Five fives.\n#### 25", "2.50", "7.0E+01")),
    "semicolons.csv": table(delimiter=";"),
    "titled.csv": "Question bank, 2025\n\n" + table() + ",\n",
    "excel.CSV": "sep=;\n" + table([(*row, "") for row in PROBLEMS], ("question", "answer", ""), delimiter=";"),
    "array.jsonl": json.dumps(RECORDS),
    "no-suffix": jsonl(RECORDS),
    "verl.csv": table(
        [(repr([{"role": "user", "content": q}]), json.dumps({"ground_truth": a})) for q, a in PROBLEMS],
        ("prompt", "reward_model"),
    ),
}


@pytest.mark.parametrize(
    "name, content",
    [
        pytest.param(name, save(text), id=f"{name} {how}")
        for name, text in TEXT_FORMATS.items()
        for how, save in SAVED.items()
    ]
    + [pytest.param(name, content, id=name) for name, content in OTHER_FILES.items()],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(load, name, content):
    rows = load(name, content)
    assert [(row.messages, row.ground_truth) for row in rows] == [
        (({"role": "user", "content": question},), answer) for question, answer in PROBLEMS
    ]
    assert [row.id for row in rows] == [row.id for row in load("clean.jsonl", jsonl(RECORDS))]


GOOD = '{"question": "q", "answer": 1}\n'


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", GOOD + '\n{"question": "q", "answer": 1\n' + GOOD, r"a.jsonl, line 3: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"question": "q', r"line 2: .*not valid JSON"),
        ("a.jsonl", GOOD + "7\n", r"line 2: expected a JSON object"),
        ("a.jsonl", GOOD + '{"a":' * 100_000, r"line 2: .*cannot be read"),
        ("a.jsonl", GOOD + '{"question": "q"}', r"line 2: no answer"),
        ("a.jsonl", GOOD + '{"text": "q", "answer": 1}', r"line 2: no prompt.*'text'.*--prompt-column"),
        ("a.jsonl", GOOD + '{"question": "q", "answer": NaN}', r"line 2: the answer is missing"),
        ("a.jsonl", GOOD + '{"question": "q", "answer": [1, 2]}', r"line 2: .*one text or number"),
        ("a.jsonl", GOOD + r'{"question": "q", "answer": "\frac12"}', r"line 2: .*lost a backslash"),
        ("a.jsonl", GOOD + r'{"question": "q", "answer": "\text{a}"}', r"line 2: .*lost a backslash"),
        ("a.jsonl", GOOD + r'{"question": "\ud83d", "answer": 1}', r"line 2: .*half a character"),
        ("a.jsonl", GOOD + '{"question": "q", "answer": "x", "verifier": "gsm8k"}', r"line 2: .*compares numbers"),
        ("a.jsonl", GOOD.encode() + b" " * 2**20 + b'{"question": "\xe9"}', r"line 2: .*not valid utf-8.*--encoding"),
        ("a.jsonl", GOOD + r'{"question": "q", "answer": "\neq 2"}', r"line 2: .*lost a backslash"),
        ("a.jsonl", GOOD + r'{"question": "q", "answer": "x \ne 2"}', r"line 2: .*lost a backslash"),
        ("a.jsonl", GOOD + r'{"question": "q", "answer": "2\rho"}', r"line 2: .*lost a backslash"),
        ("a.jsonl", r'{"question": "q", "label": "algebra", "solution": "\\boxed{4}"}', r"line 1: either 'label'"),
        ("a.jsonl", GOOD + r'{"question": "q", "label": "algebra", "solution": "4"}', r"line 2: either 'label'"),
        ("a.csv", "question,answer\nq,2-Jan\n", r"line 2: .*is a date"),
        ("a.csv", "question,answer\nq,7-\n", r"line 2: .*Write -7"),
        ("a.csv", "question,answer\nq,Mar-50\n", r"line 2: .*is a date"),
        ("a.csv", "question,answer\nq,1/2/2024\n", r"line 2: .*is a date"),
        ("a.csv", "question,answer\nq,1.23457E+14\n", r"line 2: .*has rounded"),
        ("a.tsv", 'question\tanswer\n"Hi\t1\nq\t2\nA 5"\t3\n', r"line 2: quotation marks join 3 lines"),
        ("a.json", f"[\n{GOOD},{GOOD}", r"line 4: .*cut short"),
        ("a.csv", 'question,answer\n"two\nlines",1\nwhat, then,2\n', r"line 4: the header has 2 cells"),
        ("a.csv", 'question,answer\n"open,1\nq,2\n', r"line 2: a quotation mark"),
        ("a.csv", "question,answer\nq,#DIV/0!\n", r"line 2: the answer is missing"),
        ("a.csv", "question;answer\nq;2,5\n", r"line 2: .*ambiguous"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", r"line 1: two columns"),
        ("a.csv", "question,answer\nq,1\nquestion,answer\n", r"line 3: .*a header or a total"),
        ("a.csv", "question,answer\n", r"has no rows"),
        ("a.parquet", parquet([{"question": "q", "answer": "1"}, {"question": None}]), r"row 2: 'question' is empty"),
        ("a.parquet", parquet(RECORDS)[:-20], r"damaged or unfinished Parquet"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 99)[:-9], r"damaged or unfinished gzip"),
        ("a.xlsx", b"PK\x03\x04...", r"Save it as CSV"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", r"git lfs pull"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_broken_row_is_named(load, name, content, message):
    with pytest.raises(UsageError, match=message):
        load(name, content)


@pytest.mark.parametrize(
    "name, start, filler",
    [
        ("a.jsonl", GOOD + '{"question": "', "x"),
        ("a.csv", "question,answer\n", "x"),
        ("b.csv", 'question,answer\n"', "x" * 99 + "\n"),
    ],
    ids=["jsonl", "csv", "csv cell of many lines"],
)
def test_a_huge_row_is_refused_before_its_end_is_read(load, name, start, filler):
    unreadable_end = b"\xff"
    with pytest.raises(UsageError, match="line 2: .*limit of 4,000,000"):
        load(name, (start + filler * (2 * MAX_ROW_SIZE // len(filler))).encode() + unreadable_end)


def test_a_huge_parquet_row_is_refused(load):
    with pytest.raises(UsageError, match="row 4: .*limit"):
        load("a.parquet", parquet([*RECORDS, {"question": "x" * (MAX_ROW_SIZE + 1), "answer": "1"}]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.floats(allow_nan=False) | st.none()), max_size=4),
    st.integers(1, 40),
    st.booleans(),
)
def test_json_is_read_alike_wherever_the_chunks_end(tmp_path_factory, records, chunk_size, as_array):
    file = tmp_path_factory.getbasetemp() / "chunks.json"
    file.write_bytes((json.dumps(records, indent=1) if as_array else jsonl(records)).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_SIZE", chunk_size)
        assert [record.fields for record in read_file(str(file), ())] == records


def test_what_may_be_a_mistake_is_kept_with_one_warning(load, caplog):
    rows = load("a.tsv", "question\tanswer\na\xa0b\t2,5\nc\xa0d\t3,5\n")
    assert [(row.messages[0]["content"], row.ground_truth) for row in rows] == [("a\xa0b", "2,5"), ("c\xa0d", "3,5")]
    assert len(caplog.messages) == 2 and "no-break space" in caplog.text and "decimal comma" in caplog.text


def test_a_reference_solution_never_reaches_the_prompt(load):
    turns = [("user", "1+1?"), ("assistant", "2"), ("user", "2+2?"), ("Assistant", "It is 4.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    [row] = load("a.jsonl", jsonl([{"messages": messages, "ground_truth": "4", "dataset": "GSM8K"}]))
    assert list(row.messages) == messages[:3] and row.verifiers == ("gsm8k",)


def test_labels_are_not_verifiers(load):
    verl = {"prompt": "q", "reward_model": {"ground_truth": "1"}, "data_source": "openai/gsm8k"}
    first, second = load("a.jsonl", jsonl([verl, {"problem": "q", "answer": 1, "dataset": "amc"}]))
    assert (first.verifiers, first.source, second.verifiers, second.source) == (
        ("math",),
        "openai/gsm8k",
        ("math",),
        "a",
    )


def test_only_numeric_verifiers_have_their_answers_respelt(load):
    record = {"question": "q", "ground_truth": ["007", "007", {"tests": [1]}], "dataset": ["math", "exact", "mine"]}
    assert load("a.jsonl", jsonl([record]))[0].ground_truth == ["7", "007", {"tests": [1]}]


def test_columns_and_verifier_can_be_given(load):
    content = "Notes\nAufgabe,Die Lösung,answer\nq,007,no\n"
    [row] = load("a.csv", content, prompt_column="aufgabe", answer_column="Die Lösung", verifier="exact")
    assert (row.messages[0]["content"], row.ground_truth, row.verifiers) == ("q", "007", ("exact",))


def test_config_text_is_read_in_any_encoding(tmp_path):
    (tmp_path / "c.yaml").write_bytes("a: é\r\nb: 2\r\n".encode("utf-16"))
    assert read_text(tmp_path / "c.yaml") == "a: é\nb: 2\n"
    with pytest.raises(UsageError, match="Cannot read .*absent.yaml"):
        read_text(tmp_path / "absent.yaml")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_reading_holds_only_a_small_part_of_the_file(tmp_path, name):
    records = [{"question": "q" * 4000, "answer": index} for index in range(3000)]
    write = {"a.jsonl": jsonl, "a.json": json.dumps, "a.csv": lambda rows: table(row.values() for row in rows)}[name]
    (tmp_path / name).write_text(write(records))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(str(tmp_path / name))) == 3000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name, count, first_answer",
    [
        ("aime_2024.jsonl", 30, "204"),
        ("aime_2025.jsonl", 30, "70"),
        ("brumo_2025.jsonl", 30, "2^{99}"),
        ("math_500.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("gsm8k_train.jsonl", 7473, "72"),
        ("gsm8k_test.jsonl", 1319, "18"),
        ("dapo_math_17k.parquet", 17917, "34"),
        ("graded/math_cot_100.jsonl", 100, "420"),
        ("layouts/aime_2024_verl.parquet", 30, "204"),
        ("layouts/open_instruct_rlvr.jsonl", 100, "8"),
    ],
)
def test_real_files_load_whole_with_no_options(shared, name, count, first_answer):
    rows = list(read_rows(str(shared / "data" / name)))
    assert len({row.id for row in rows}) == len(rows) == count and rows[0].ground_truth == first_answer
    assert {name for row in rows for name in row.verifiers} <= {"math", "gsm8k"}
    if "gsm8k" in name or "aime" in name:
        assert all(str(int(row.ground_truth)) == row.ground_truth for row in rows)


def test_a_number_in_brackets_gets_a_warning(load, caplog):
    assert load("a.csv", "question,answer\nq,(7)\n")[0].ground_truth == "(7)" and "write -7" in caplog.text


def test_a_long_plain_start_leaves_the_rest_utf_8(load):
    assert load("a.jsonl", GOOD + " " * 2**20 + '{"question": "é", "answer": 1}')[1].messages[0]["content"] == "é"


def test_an_encoding_can_be_named(load):
    content = "question,answer\nŁódź?,1\n".encode("cp1250")
    assert load("a.csv", content, encoding="windows-1250")[0].messages[0]["content"] == "Łódź?"
    with pytest.raises(UsageError, match="line 2: the text is not valid utf-8"):
        load("a.csv", content, encoding="utf-8")
    with pytest.raises(UsageError, match="no text encoding 'klingon'"):
        load("a.csv", content, encoding="klingon")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text("aé×½€“°²–ß±√≤数🙂 ", min_size=1, max_size=8), st.sampled_from(["utf-8", "utf-16", "cp1252"]))
def test_the_encoding_of_a_short_file_is_told(tmp_path_factory, question, encoding):
    content = f"question,answer\n{question},1\n".encode(encoding, "ignore")
    file = tmp_path_factory.getbasetemp() / "short.csv"
    file.write_bytes(content)
    assert read_text(file) == content.decode(encoding)


def test_reading_says_what_it_read(load, caplog):
    caplog.set_level("INFO")
    load("a.csv", "ID,question,answer,level\n7,é,1,hard\n8,q,2,easy\n".encode("cp1252"))
    [line] = caplog.messages
    assert line.endswith(
        "a.csv (as Windows-1252): prompt from 'question', answer from 'answer', id from 'id', graded by math; "
        "ignored columns: level."
    )


def test_a_row_keeps_its_columns_and_its_own_id(load):
    [row] = load("a.csv", 'id,question,answer,numbers,code\nq7,q,1,"[1, 2]",007\n')
    assert (row.row_id, row.columns["numbers"], row.columns["code"]) == ("q7", [1, 2], "007")


def test_parts_of_a_prompt_in_other_columns_are_named_and_can_be_joined(load, caplog):
    record = {"system": "Be brief.", "context": "Two cats.", "question": "How many?", "choices": [1, 2], "answer": "B"}
    load("a.jsonl", jsonl([record]))
    assert "--prompt-column) to system+context+question+choices" in caplog.text
    [row] = load("a.jsonl", jsonl([record]), prompt_column="system+context+question+choices")
    assert [message["content"] for message in row.messages] == ["Be brief.", "Two cats.\n\nHow many?\n\nA. 1\nB. 2"]


@pytest.mark.parametrize("latex", [r"\frac{1}{2}", r"2 \times 4", r"x \neq 2", r"\beta", r"\rho", r"\tan x"])
def test_a_prompt_that_lost_a_backslash_is_named(load, caplog, latex):
    load("a.jsonl", jsonl([{"question": "def f():\n\ttext = 1\nequal", "answer": 1}]))
    assert not caplog.messages
    load("a.jsonl", GOOD + f'{{"question": "Find {latex}", "answer": 1}}')
    assert "line 2" in caplog.text and "lost a backslash" in caplog.text


@pytest.mark.parametrize("kind", [pyarrow.float32(), pyarrow.float16()])
def test_a_narrow_float_is_its_shortest_decimal(tmp_path, kind):
    answers = pyarrow.array([0.1, 2.7]).cast(kind)
    nested = pyarrow.StructArray.from_arrays([answers], ["ground_truth"])
    listed = pyarrow.ListArray.from_arrays([0, 1, 2], answers)
    for columns in ({"answer": answers}, {"reward_model": nested}, {"answer": listed}):
        pyarrow.parquet.write_table(pyarrow.table({"question": ["a", "b"], **columns}), tmp_path / "a.parquet")
        assert [row.ground_truth for row in read_rows(str(tmp_path / "a.parquet"))] == ["0.1", "2.7"]
    row = next(read_rows(str(tmp_path / "a.parquet"), verifier="mine"))
    assert row.ground_truth == row.columns["answer"] == [0.1]

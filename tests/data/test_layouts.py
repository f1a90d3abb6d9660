"""Dolci's rows, and the benchmarks for code and instruction following."""

import base64
import json
import pickle
import zlib

import pytest

from olmo_rl.data.rows import read_rows

ASSERTS = ["assert f(1) == 2"]
STDIO = [{"input": "1\n", "output": "2\n"}]
CONSTRAINTS = "[{'instruction_id': ['punctuation:no_comma'], 'kwargs': [None]}]"
PROSE = "The capital of Peru is Lima."


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.fixture
def load(tmp_path):
    def load(record, **options):
        (tmp_path / "rows.jsonl").write_text(json.dumps(record))
        [row] = read_rows(str(tmp_path / "rows.jsonl"), **options)
        return row

    return load


@pytest.mark.parametrize(
    ("verifier", "truth"),
    [
        ("math", "42"),
        ("code", json.dumps(ASSERTS)),
        ("code", ASSERTS),
        ("code", packed(ASSERTS)),
        ("code_stdio", json.dumps(STDIO)),
        ("code_stdio", packed(STDIO)),
        ("code_stdio", packed(json.dumps(STDIO))),
        ("ifeval", CONSTRAINTS),
        ("general-quality_ref", PROSE),
    ],
)
def test_a_dolci_row_loads_alike_with_its_verifiers_name_and_without(load, verifier, truth):
    record = {"prompt": "user: Do it.", "ground_truth": [truth], "input_ids": [1, 2], "custom_id": "x1"}
    for row in (load(record | {"dataset": [verifier]}), load(record), load(record, verifier=verifier)):
        assert row.messages == ({"role": "user", "content": "Do it."},)
        assert (row.verifiers, row.ground_truth, row.row_id) == ((verifier,), truth, "x1")
        assert "input_ids" not in row.columns


def test_a_list_of_one_test_is_no_wrapper(load):
    for verifier, tests in (("code", ASSERTS), ("code_stdio", STDIO)):
        assert load({"prompt": "q", "ground_truth": tests, "dataset": verifier}).ground_truth == tests


def test_a_dolci_dialogue_has_its_turns(load):
    prompt = "system: Be kind.\nuser: Read:\nuser: ann \ud83d\nassistant: Done.\nuser: And now?"
    row = load({"messages": None, "prompt": prompt, "ground_truth": ["1"], "dataset": ["math"]})
    assert [(message["role"], message["content"]) for message in row.messages] == [
        ("system", "Be kind."),
        ("user", "Read:\nuser: ann \ufffd"),
        ("assistant", "Done."),
        ("user", "And now?"),
    ]
    assert load({"prompt": "user: ann is who?", "answer": 1}).messages[0]["content"] == "user: ann is who?"


def test_benchmarks_are_known_by_their_columns(load):
    stub, test = "def f(x):\n    'Adds one.'\n", "def check(f):\n    assert f(1) == 2"
    humaneval = {"task_id": "HumanEval/0", "prompt": stub, "entry_point": "f", "test": test, "solution": "no"}
    row = load(humaneval)
    assert (row.verifiers, row.ground_truth, row.row_id) == (("code",), [f"{test}\ncheck(f)"], "HumanEval/0")
    assert row.columns["code_prefix"] == stub and stub in row.messages[0]["content"]
    assert load(humaneval, verifier="mine").ground_truth == "no"

    row = load({"text": "Add one.", "code": "secret", "test_setup_code": "n = 1", "test_list": ASSERTS})
    assert (row.verifiers, row.ground_truth) == (("code",), ["n = 1\nassert f(1) == 2"])
    assert ASSERTS[0] in row.messages[0]["content"] and "secret" not in row.messages[0]["content"]

    row = load({"prompt": "Write.", "instruction_id_list": ["a:b"], "kwargs": [{"n": 3, "other": None}]})
    assert (row.verifiers, json.loads(row.ground_truth)) == (
        ("ifeval",),
        [{"instruction_id": ["a:b"], "kwargs": [{"n": 3}]}],
    )


@pytest.mark.parametrize(
    ("name", "count", "verifier"),
    [("humaneval", 164, "code"), ("mbpp_test", 500, "code"), ("ifeval_mistral_7b", 541, "ifeval")],
)
def test_the_published_files_load_whole(shared, name, count, verifier):
    rows = list(read_rows(str(shared / "data" / "verifiers" / f"{name}.jsonl"), evaluation=True))
    assert len({row.row_id for row in rows}) == count and {row.verifiers for row in rows} == {(verifier,)}

import json

import pytest

from olmo_rl.cli.main import main
from tests.rewards.test_scorer import MINE


@pytest.fixture
def score(tmp_path, capsys):
    def score(rows, *flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        status = main(["score", str(tmp_path / "rows.jsonl"), *flags])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return score


def test_every_known_case_is_graded_right(shared, score):
    cases = [json.loads(line) for line in (shared / "cases/grading.jsonl").read_text().splitlines()]
    _, rows, _ = score([case | {"correct": None} for case in cases], "--timeout", "60")
    assert rows == [case | {"reward": float(case["correct"])} for case in cases]


def test_rows_come_back_in_order_with_their_own_verifiers(score):
    rows = [
        {"completion": f"It is {n}.", "ground_truth": n - n % 3, "verifier": ["gsm8k", "math"][n % 2]}
        for n in range(600)
    ]
    status, scored, err = score(rows)
    assert scored == [row | {"correct": n % 6 == 0, "reward": n % 6 == 0} for n, row in enumerate(rows)]
    assert status == 0 and "100 of 600 correct." in err


def test_a_users_verifier_and_its_faults(score):
    status, rows, err = score([{"completion": text} for text in ("0.5", "segfault", "1")], "--verifier", f"{MINE}:obey")
    assert [(row["reward"], row.get("fault")) for row in rows] == [(0.5, None), (0, "crash"), (1, None)]
    assert status == 0 and "crash 1" in err
    assert score([{"completion": "raise"}], "--verifier", f"{MINE}:obey")[0] == 1


def test_a_row_cannot_name_code(score, tmp_path):
    (tmp_path / "v.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\ndef f(a, b): return 1")
    row = {"completion": "", "verifier": f"{tmp_path}/v.py:f"}
    status, _, err = score([row])
    assert status == 2 and "line 1: there is no verifier" in err and not (tmp_path / "imported").exists()
    assert score([row | {"verifier": "Mine"}], "--define", f"mine={tmp_path}/v.py:f")[1][0]["correct"]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"ground_truth": 1}, "line 1: no completion"),
        ({"completion": None, "ground_truth": 1}, "line 1: the completion must be text"),
        ({"completion": "a"}, "line 1: no ground truth"),
        ({"completion": "a", "ground_truth": 1, "truncated": "maybe"}, "line 1: `truncated` must be true or false"),
        ({"completion": "a", "ground_truth": "7", "verifier": "code"}, "line 1: the verifier 'code' cannot grade it"),
    ],
)
def test_a_broken_row_is_named(score, row, message):
    status, _, err = score([row])
    assert status == 2 and message in err


def test_rows_are_read_as_training_reads_them(score):
    constraint = "[{'instruction_id': ['punctuation:no_comma'], 'kwargs': [None]}]"
    rows = [
        {"completion": "It is 18", "ground_truth": "18", "dataset": "gsm8k", "note": float("nan")},
        {"completion": "No commas", "ground_truth": [constraint], "dataset": ["ifeval"]},
        {"completion": "def f(): return 1", "text": "Write f.", "test_list": ["assert f() == 1", "assert f() == 2"]},
        *[{"completion": "Answer: 1", "ground_truth": "1", "truncated": word} for word in (1, "yes", "FALSE")],
    ]
    status, scored, err = score(rows, "--rewards.truncated_reward=-1", "--rewards.code.cpu_seconds=5")
    assert status == 0 and [row["reward"] for row in scored] == [1, 1, 0.5, -1, -1, 1]
    assert scored[0]["note"] is None and "verifier from 'dataset'" in err


def test_no_verdict_and_parts_are_shown(score):
    flags = ("--verifier", f"{MINE}:obey", "--verifier", "passthrough")
    _, [scored, failed], _ = score([{"completion": "0.5", "masked": "no verdict"}, {"completion": "nothing"}], *flags)
    assert scored == {"completion": "0.5", "correct": False, "reward": 0.5, "parts": {"obey": 0.5, "passthrough": 0}}
    assert (failed["masked"], failed["fault"]) == ("no verdict", "error")
    assert not score([{"completion": "Answer: 1", "ground_truth": "1"}], "--thinking")[1][0]["correct"]


def test_one_row_is_counted_in_numbers(score):
    assert "1 of 1 correct." in score([{"completion": "Answer: 4", "ground_truth": 4}])[2]

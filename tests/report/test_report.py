"""The report's data and its command, with no browser."""

import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.cli.main import main
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.report.rollout_sample import BUDGET, _coarse_to_fine, _Cutter, sample_rollouts
from olmo_rl.report.runs import config_table
from olmo_rl.store.ending import Ending, Outcome, write_ending
from tests.report.records import episode, group, write_evaluation, write_run


def batches(groups, samples, text):
    return lambda step: [
        group((step - 1) * groups + g, [episode(text, s % 2, [step - 1] * 4) for s in range(samples)])
        for g in range(groups)
    ]


def page_data(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


@given(st.integers(0, 300))
@settings(derandomize=True, max_examples=40, deadline=None)
def test_every_step_has_one_turn_and_the_first_turns_span_the_run(count):
    order = list(_coarse_to_fine(range(1, count + 1)))
    assert sorted(order) == list(range(1, count + 1))
    early = sorted(order[:9])
    assert all(later - step <= count / 8 + 1 for step, later in zip(early, early[1:], strict=False))


@given(st.text(max_size=20), st.randoms())
@settings(derandomize=True, max_examples=40, deadline=None)
def test_pieces_join_to_the_text_wherever_the_cuts_fall(text, random):
    tokens = TINY._tokenizer.encode(text, add_special_tokens=False)
    versions = sorted(random.randrange(3) for _ in tokens)
    pieces = TINY.pieces(text, tokens, versions)
    assert "".join(piece for _, piece in pieces) == text
    assert [version for version, _ in pieces] == (sorted(set(versions)) or [None])


TINY = _Cutter("tiny")


def test_marks_follow_tokens_and_without_a_tokenizer_are_estimated(tmp_path, caplog):
    text = "ééééabcd"
    tokens = load_tokenizer("tiny").encode(text, add_special_tokens=False)
    versions = [0] * 5 + [1] * 7  # In the middle of the third é.
    assert TINY.pieces(text, tokens, versions) == [(0, "éé"), (1, "ééabcd")] and TINY.is_exact
    lost = _Cutter(str(tmp_path / "moved"))
    assert lost.pieces(text, tokens, versions) == [(0, "ééé"), (1, "éabcd")]
    assert not lost.is_exact and "approximate" in caplog.text


def test_a_sample_has_whole_groups_from_all_over_the_run(tmp_path):
    folder = write_run(tmp_path, 10, batches(6, 4, "x" * 100))
    sample = sample_rollouts(folder, None, budget=40_000)
    assert sample["episodes"] == 240
    assert [g["step"] for g in sample["groups"]] == sorted([*range(1, 11)] * 2)
    assert {len(g["episodes"]) for g in sample["groups"]} == {4}
    assert len({g["id"] % 6 for g in sample["groups"]}) > 2, "not always a batch's first groups"
    assert len(sample_rollouts(folder, None, BUDGET)["groups"]) == 60


def test_a_run_that_fits_is_whole_however_uneven_its_steps(tmp_path):
    def batch(step):
        return [group(step + n, [episode("x" * 100, 0, [step - 1])] * 4) for n in range(20 if step == 5 else 1)]

    assert len(sample_rollouts(write_run(tmp_path, 5, batch), None, budget=55_000)["groups"]) == 24


def test_damaged_files_are_reported_and_the_rest_is_shown(tmp_path, capsys):
    folder = write_run(tmp_path, 3, batches(1, 2, "x"))
    folder.rollouts(2).write_bytes(b"PAR1")
    write_evaluation(folder, 0, "aime", 0.5)
    (folder.evaluation(0, "aime") / "summary.json").write_text("{")
    assert main(["report", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert out == f"{tmp_path / 'report.html'}\n" and err.startswith("warning: Left out the evaluation")
    assert "FAILED" in (tmp_path / "report.html").read_text()
    assert [g["step"] for g in page_data(tmp_path / "report.html")[0]["rollouts"]["groups"]] == [1, 3]


def page_text(folder):
    assert main(["report", str(folder.path)]) == 0
    return " ".join(re.sub(r"<[^>]*>", "", (folder.path / "report.html").read_text()).split())


@pytest.mark.parametrize(
    ("outcome", "is_locked", "shown"),
    [
        (Outcome.RUNNING, True, "run running Step 1"),
        (Outcome.RUNNING, False, "run stopped Step 1 .*It was killed"),
        (Outcome.INTERRUPTED, False, "run stopped Step 1 .*The reason"),
        (Outcome.FAILED, False, "run failed Step 1 .*The reason"),
    ],
)
def test_the_page_says_how_an_unfinished_run_ended(tmp_path, outcome, is_locked, shown):
    folder = write_run(tmp_path / "run", 1, batches(1, 2, "x"))
    write_ending(folder.path, Ending(outcome, 1, "The reason."))
    with contextlib.ExitStack() as stack:
        if is_locked:
            stack.callback(folder.lock().release)
        assert re.search(shown, page_text(folder))


def test_the_headline_has_each_sets_intervals_and_a_graded_reward(tmp_path):
    folder = write_run(tmp_path, 1, batches(1, 2, "x"))
    for step in (0, 1):
        write_evaluation(folder, step, "aime", 0.25 + step / 4)
        write_evaluation(folder, step, "digits", 0.0, mean_reward=0.125 + step / 2)
        write_evaluation(folder, step, "scaled", 0.5, mean_reward=5.0)
    text = page_text(folder)
    assert "0.250 (0.20 to 0.32) on aime at step 0 0.500 (0.45 to 0.57) on aime at step 1 " in text
    assert "0.125 mean reward on digits at step 0 0.625 mean reward on digits at step 1 " in text
    assert "0.500 (0.45 to 0.57) on scaled at step 1, mean reward 5.000" in text
    assert "Clean 1 step. Groups" in text and "pending if it was still" in text and "A visit is" in text


def test_config_rows():
    configs = [{"a": {"b": 1, "c": None, "d": {}}}, {"a": {"b": 1, "c": {"x": "é"}, "d": {}, "e": {"f": 2}}}]
    assert [(row.key, *row.values, row.differs) for row in config_table(configs)] == [
        ("a.b", "1", "1", False),
        ("a.c", "null", '{"x": "é"}', True),
        ("a.d", "{}", "{}", False),
        ("a.e.f", "", "2", True),
    ]


def test_runs_of_the_same_name_are_told_apart(tmp_path):
    paths = [str(write_run(tmp_path / parent / "run", 1, batches(1, 2, "x")).path) for parent in "ab"]
    assert main(["report", *paths, paths[0], "--out", str(tmp_path / "new" / "both.html")]) == 0
    assert [run["name"] for run in page_data(tmp_path / "new" / "both.html")] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a run folder"),
        (["run", "--out", "run/metrics.jsonl"], "must name an .html file"),
        (["run", "--out", "run/metrics.jsonl/report.html"], "Choose another file with --out"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, capsys, arguments, message):
    write_run(tmp_path / "run", 1, batches(1, 2, "x"))
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_the_page_of_a_long_run_is_small(tmp_path):
    write_run(tmp_path, 1000, batches(16, 8, "So x < 1, and\n" * 100))
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").stat().st_size < 1.5 * BUDGET
    (run,) = page_data(tmp_path / "report.html")
    assert run["rollouts"]["episodes"] == 128_000 and len(run["metrics"]["scores"]) == 1000
    assert {1, 500, 1000} <= {g["step"] for g in run["rollouts"]["groups"]}

import base64
import json
import pickle
import sys
import zlib
from pathlib import PurePath

import pytest

from olmo_rl import CodeSettings
from olmo_rl.rewards import outage
from olmo_rl.rewards.programs.extraction import find_program
from olmo_rl.rewards.programs.grader import score_outcomes
from olmo_rl.rewards.programs.tests import read_tests, same_output
from olmo_rl.rewards.protocol import Attempt, Score
from olmo_rl.sandbox.runner import Outcome
from olmo_rl.types import NO_VERDICT
from tests.rewards.servers import serving
from tests.rewards.test_scorer import started

ASSERTS = [f"assert double({n}) == {2 * n}" for n in range(4)]
PAIRS = [{"input": "2\n3", "output": "5"}, {"input": "2\n2", "output": "4"}]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux confines programs")


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nDone."


@pytest.mark.parametrize("kind, tests", [("code", ASSERTS), ("code", ASSERTS[:1]), ("code_stdio", PAIRS)])
def test_every_encoding_gives_the_same_tests(kind, tests):
    for encoded in (tests, json.dumps(tests), packed(tests), packed(json.dumps(tests))):
        assert read_tests(kind, encoded) == read_tests(kind, [encoded]) == tests


def test_what_is_no_list_of_tests_is_refused():
    assert read_tests("code_stdio", [{"input": ["2", "3"], "output": 5}]) == PAIRS[:1]
    for truth, message in [
        (packed([PurePath("a")]), "pickle that names pathlib"),
        (base64.b64encode(zlib.compress(b"\x80\x04]")).decode(), "damaged pickle"),
        ([], "list of tests"),
        (None, "list of tests"),
        ([ASSERTS[0], ""], "test 2 must be Python code"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_tests("code", truth)


@pytest.mark.parametrize(
    "completion, program",
    [
        ("```python\na\n```\nBetter:\n```py\nb\n```\nIt prints:\n```\n7\n```", "b"),
        ("```\npython\na\n```", "a"),
        ("Try ```Python\r\na\r\nb```", "a\nb"),
        ("1. Write:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("```python\nprint('```', 1)\n```", "print('```', 1)"),
        ("```python\na\n```</think>b", "b"),
        ("</think><answer>```python\na\n```</answer>", "a"),
        ("```python\na", "a"),
        ("<think>```python\na\n```", None),
        (" " * 200_000 + "`" * 2, "``"),
    ],
    ids=range(10),
)
def test_finding_the_program(completion, program):
    found = find_program(Attempt(completion))
    assert (found and found.rstrip()) == program


def test_comparing_output():
    for printed, expected in [("1 \r\n 2\n\n", "1\n2"), ("1.0  2.50", "1 2.5"), ("", "\n")]:
        assert same_output(printed, expected)
    for printed, expected in [("1\n2", "1 2"), ("yes", "YES"), ("0.3333", "0.33333"), ("101", "0101"), ("1_0", "10")]:
        assert not same_output(printed, expected)


def test_threshold_and_time_penalty():
    outcomes = [Outcome(True, 1.0), Outcome(False, 0.0), Outcome(True, 0.0), Outcome(True, 0.0)]
    assert score_outcomes(outcomes, 4, CodeSettings(0.75)) == Score(0.75, correct=False)
    assert score_outcomes(outcomes, 4, CodeSettings(cpu_seconds=2, time_penalty=True)).value == 2.5 / 4
    remaining = iter(outcomes)
    assert score_outcomes(remaining, 4, CodeSettings(0.99)).value == 0 and len(list(remaining)) == 2


@needs_linux
def test_programs_through_the_scorer():
    with started(code=CodeSettings(0.5, cpu_seconds=0.5), scale=10, workers=1) as session:
        bodies = ["2 * n", "n * n", "0", "exit()", "2 * n"]
        episodes = session.score([fenced(f"def double(n): return {body}") for body in bodies], ["code"], ASSERTS)
        assert [(episode.reward, episode.correct, episode.masked) for episode in episodes] == [
            (reward, reward == 10, None) for reward in (10, 5, 0, 0, 10)
        ]
        stub = {"code_prefix": 'import operator\ndef double(n):\n    """Twice n."""\n'}
        replies = ["    return n + n", fenced("def double(n): return operator.mul(n, 2)"), "I cannot."]
        assert session.rewards(replies, ["code"], ASSERTS, columns=stub) == [10, 10, 0]
        right = "print(int(input()) + int(input()))"
        programs = [right, right.replace("+", "*"), right + "\nexit(1)", right + "\nwhile True: print()"]
        assert session.rewards([fenced(program) for program in programs], ["code_stdio"], packed(PAIRS)) == [
            10,
            5,
            0,
            0,
        ]


def test_a_remote_service(monkeypatch):
    monkeypatch.setattr(outage, "FIRST_PAUSE", 0.01)
    seen = {}

    def respond(path, body, headers):
        seen[path] = body
        return (500, {}) if body["program"] == "down" else (200, {"results": [1, -2], "runtimes": [0.1, -1]})

    with serving(respond) as url, started(code=CodeSettings(cpu_seconds=1, url=f"{url}/test_program")) as session:
        assert session.rewards(["a"], ["code_stdio"], packed(PAIRS)) == [0.5]
        assert [each.masked or each.reward for each in session.score(["a", "down"], ["code"], ASSERTS)] == [
            0.25,
            NO_VERDICT,
        ]
    assert seen["/test_program_stdio"] == {"program": "a", "tests": PAIRS, "max_execution_time": 1}
    assert seen["/test_program"]["tests"] == ASSERTS


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@needs_linux
@pytest.mark.full
def test_humaneval_mbpp_and_contest_programs(shared):
    folder = shared / "data/verifiers"
    with started() as session:
        solved = 0
        for task in read(folder / "humaneval.jsonl"):
            programs = [fenced(task["prompt"] + task[key]) for key in ("canonical_solution", "solution")]
            test = f"{task['test']}\ncheck({task['entry_point']})"
            rewards = session.rewards([*programs, fenced(task["prompt"])], ["code"], [test])
            assert rewards == [1, task["passes"], 0], task["task_id"]
            solved += rewards[1]
        assert solved == 93
        for task in read(folder / "mbpp_test.jsonl"):
            tests = [f"{task['test_setup_code']}\n{test}" for test in task["test_list"]]
            assert session.rewards([fenced(task["code"])], ["code"], tests) == [1], task["task_id"]
        for task in read(folder / "stdio_calico.jsonl"):
            rewards = session.rewards(
                [fenced(each["program"]) for each in task["programs"]], ["code_stdio"], task["tests"]
            )
            assert rewards == [sum(each["passes"]) / len(task["tests"]) for each in task["programs"]]

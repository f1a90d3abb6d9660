import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from olmo_rl.errors import RunError, UsageError
from olmo_rl.rewards.config import RewardConfig, VerifierConfig
from olmo_rl.rewards.faults import MAX_FAILING_GROUPS
from olmo_rl.types import NO_VERDICT, Completion, Prompt

MINE = Path(__file__).with_name("mine.py")
OBEY = {"obey": f"{MINE}:obey"}


class Session:
    """A started scorer on a loop of its own."""

    def __init__(self, runner, scorer):
        self.run, self.scorer = runner.run, scorer

    async def group(self, texts, verifiers=("obey",), truth="12", lengths=None, columns=None, tokens=()):
        completions = [
            Completion((0,) * n, finish="length" if n == 10 else "stop") for n in lengths or [1] * len(texts)
        ]
        messages = ({"role": "user", "content": r"\boxed{12}?"},)
        prompt = Prompt("7-abc", tokens, truth, tuple(verifiers), "sums", messages, columns or {})
        return await self.scorer.score(prompt, completions, texts)

    def score(self, *args, **options):
        return self.run(self.group(*args, **options))

    def rewards(self, *args, **options):
        return [episode.reward for episode in self.score(*args, **options)]


@contextlib.contextmanager
def started(tokenizer=None, **options):
    scorer = RewardConfig(**{"verifiers": OBEY} | options).build(max_tokens=10, tokenizer=tokenizer)
    with asyncio.Runner() as runner:
        try:
            runner.run(scorer.start())
            yield Session(runner, scorer)
        finally:
            pids = scorer.registry.pool.pids
            runner.run(scorer.close())
    assert not any(map(is_running, pids))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def noted_pids(note):
    return [int(pid) for pid in eventually(lambda: note.exists() and note.read_text().split())]


def test_several_verifiers_with_weights():
    verifiers = {"Length": VerifierConfig(f"{MINE}:Length", weight=-0.5), "math": VerifierConfig(weight=2)}
    with started(verifiers=verifiers, scale=10) as session:
        episodes = session.score(["Answer: 12", "No"], ["math_aime", "length"])
        assert [(e.reward, e.verifier_reward, e.correct) for e in episodes] == [(7.5, 7.5, True), (-2.5, -2.5, False)]
        [partly] = session.score(["Answer: 12"], ["gsm8k", "exact"], truth=["12", "twelve"])
        assert (partly.reward, partly.correct) == (10, False)


def test_a_verifier_gets_what_it_asks_for_and_math_never_sees_the_prompt():
    with started(verifiers={"context": f"{MINE}:context"}) as session:
        assert session.rewards(["a", "b"], ["context"], {"base": 100}, lengths=[1, 10]) == [111, 121]
        assert session.rewards(["I give up."], ["math"]) == [0]


def test_an_entry_point_is_used_only_when_the_config_names_it(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[olmo_rl.verifiers]\nhalf = plugin:half\n")
    (tmp_path / "plugin.py").write_text("def half(completion, ground_truth): return 0.5")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("half", "plugin:half"):
        with pytest.raises(UsageError, match=f"a.csv, line 4: there is no verifier '{name}'"):
            RewardConfig().check({name: "a.csv, line 4"})
    with started(verifiers={"half": VerifierConfig()}) as session:
        assert session.rewards([""], ["half"]) == [0.5]


@pytest.mark.parametrize(
    "options, rewards, correct, masked",
    [
        ({}, [1, 1, 1, 1], True, None),
        ({"mask_truncated": True}, [1, 1, 1, 1], True, "truncated"),
        ({"truncated_reward": 0.0}, [1, 1, 1, 0], False, None),
        ({"truncated_reward": -2.0, "scale": 10.0}, [10, 10, 10, -2], False, None),
        ({"overlong_tokens": 4, "overlong_penalty": 2.0}, [1, 1, 0.5, -1], True, None),
    ],
)
def test_truncation_and_the_soft_length_penalty(options, rewards, correct, masked):
    with started(**options) as session:
        episodes = session.score(["12"] * 4, ["gsm8k"], lengths=[1, 6, 7, 10])
    assert [episode.reward for episode in episodes] == rewards
    assert [(episode.correct, episode.masked) for episode in episodes] == [(True, None)] * 3 + [(correct, masked)]


@pytest.mark.parametrize(
    "options, rewards", [({"require_format": True}, [10, 0, 0]), ({"format_reward": 1.0}, [11, 1, 10])]
)
def test_the_format_gates_or_adds(options, rewards):
    texts = ["13?</think> <answer>12</answer>", r"\boxed{12}</think><answer>13</answer>", r"\boxed{12}"]
    with started(scale=10, **options) as session:
        assert session.rewards(texts, ["math"]) == rewards


def test_a_hang_crash_or_blow_up_costs_one_sample(tmp_path, capfd):
    texts = ["1", f"hang {tmp_path}/note", "2", "segfault", "exit", "3", "hoard", "raise", "4"]
    with started(timeout=1.0, memory_mb=256) as session:
        episodes = session.score(texts)
        assert [episode.fault or episode.reward for episode in episodes] == (
            [1, "timeout", 2, "crash", "crash", 3, "crash", "error", 4]
        )
        assert all(episode.masked == NO_VERDICT and not episode.correct for episode in episodes if episode.fault)
        eventually(lambda: not any(map(is_running, noted_pids(tmp_path / "note"))))
        assert session.rewards(["5"]) == [5]
    assert "chatter" not in capfd.readouterr().out


def test_hostile_answers_are_wrong_and_a_slow_import_is_no_timeout():
    with started(timeout=1.0) as session:
        episodes = session.score([r"\boxed{7^{7^{7^{7}}}}", r"\text{" * 33_334, r"\boxed{\sqrt{144}}"], ["math"])
    assert [(episode.correct, episode.fault) for episode in episodes] == [(False, None), (False, None), (True, None)]


def test_the_time_limit_is_for_one_sample_not_for_starting_or_for_the_group(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1.5)\nfrom beside_slow import obey")
    (tmp_path / "beside_slow.py").write_text(MINE.read_text())
    with started(verifiers={"obey": f"{tmp_path}/slow.py:obey"}, timeout=1.0) as session:
        assert session.rewards(["sleep 0.3"] * 5) == [1] * 5


def test_grading_is_the_same_from_any_thread():
    def grade():
        with started() as session:
            return session.rewards([r"\boxed{\frac{6}{8}}"], ["math"], "0.75")

    assert grade() == asyncio.run(asyncio.to_thread(grade)) == [1]


def test_a_comparison_that_raises_is_counted_not_taken_for_a_wrong_answer():
    with started(verifiers={"math": f"{MINE}:broken_comparison"}, timeout=60) as session:
        episodes = session.score([r"\boxed{\sqrt{144}}", r"\boxed{13}"], ["math"])
    assert [(episode.reward, episode.fault) for episode in episodes] == [(0, "error"), (0, None)]


def test_a_worker_killed_from_outside_costs_at_most_one_sample(tmp_path):
    async def kill_while_busy():
        group = asyncio.create_task(session.group(["1", f"hang {tmp_path}/note", "3"]))
        os.kill((await asyncio.to_thread(noted_pids, tmp_path / "note"))[0], signal.SIGKILL)
        return await group

    with started(timeout=60) as session:
        [idle] = session.scorer.registry.pool.pids
        os.kill(idle, signal.SIGKILL)
        assert session.rewards(["1", "2"]) == [1, 2]
        assert [episode.fault or episode.reward for episode in session.run(kill_while_busy())] == [1, "crash", 3]


def test_groups_keep_their_own_scores_when_one_is_cancelled(tmp_path):
    async def scenario():
        stuck = asyncio.create_task(session.group([f"hang {tmp_path}/note"]))
        others = asyncio.gather(*(session.group([str(n), str(-n)]) for n in range(40)))
        pids = await asyncio.to_thread(noted_pids, tmp_path / "note")
        stuck.cancel()
        return pids, await others

    with started(timeout=60, workers=3) as session:
        pids, groups = session.run(scenario())
        assert [[episode.reward for episode in group] for group in groups] == [[n, -n] for n in range(40)]
        eventually(lambda: not any(map(is_running, pids)))


def test_a_verifier_that_keeps_raising_stops_the_run():
    with started() as session:
        for _ in range(3 * MAX_FAILING_GROUPS):
            assert session.rewards(["raise", "1", "1"]) == [0, 1, 1]
        with pytest.raises(RunError, match=r"(?s)keeps failing.*row 7-abc of sums.*mine.py.*KeyError: 'no such unit'"):
            for _ in range(MAX_FAILING_GROUPS):
                session.score(["raise", "1"])


@pytest.mark.parametrize("text, value", [("nan", "nan"), ("inf", "inf")])
def test_a_score_that_is_no_number_stops_the_run_at_once(text, value):
    with started() as session, pytest.raises(RunError, match=rf"(?s)row 7-abc.*mine.py.*in obey.*returned {value}"):
        session.score(["1", text])


@pytest.mark.parametrize(
    "code, message",
    [("def f(:", "SyntaxError"), ("def g(a, b): ...", "has no 'f'"), ("def f(text): ...", r"must take \(completion")],
)
def test_a_verifier_that_does_not_load_is_refused_at_the_start(tmp_path, code, message):
    (tmp_path / "v.py").write_text(code)
    with pytest.raises(UsageError, match=message), started(verifiers={"v": f"{tmp_path}/v.py:f"}):
        pass


@pytest.mark.parametrize(
    "options, message",
    [
        ({"timeout": 0}, "timeout must be at least"),
        ({"on_fault": "skip"}, "on_fault must be one of mask, zero"),
        ({"verifiers": {"v": 3}}, "rewards.verifiers must be"),
        ({"verifiers": {"v": VerifierConfig(judge_prompt="Rate it.")}}, "must have {completion}"),
        ({"verifiers": {"v": VerifierConfig("math", score_range=(0, 5))}}, "needs a judge_prompt"),
        ({"scale": float("nan")}, "scale must be a finite"),
        ({"overlong_tokens": 11}, "must not exceed max_tokens"),
        ({"verifiers": {"v": "absent.py:f"}}, "no such file"),
        ({"verifiers": {"v": "gsm8"}}, "Did you mean 'gsm8k'"),
    ],
)
def test_mistakes_in_the_config(options, message):
    with pytest.raises(UsageError, match=message):
        RewardConfig(**options).build(10)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a process that hangs in C code this way")
def test_workers_outlive_ctrl_c_but_not_their_parent(tmp_path):
    script = f"""
import asyncio, signal
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.types import Completion, Prompt
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
scorer = Scorer(RewardSettings(timeout=600), {OBEY!r})
asyncio.run(scorer.score(Prompt("1", (), 1, ("obey",)), [Completion()], ["hang {tmp_path}/note"]))
"""
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, stdout=subprocess.PIPE) as parent:
        try:
            pids = noted_pids(tmp_path / "note")
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == b"interrupted\n"
            assert all(map(is_running, pids)) and os.getsid(pids[0]) != parent.pid
        finally:
            parent.kill()
    eventually(lambda: not any(map(is_running, pids)))

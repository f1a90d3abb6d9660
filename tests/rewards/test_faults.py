"""A fault is not a score."""

import asyncio
import os
import resource
import signal

import psutil
import pytest

from olmo_rl.errors import RunError
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.rewards import built_in, pool
from olmo_rl.rewards.faults import MAX_FAILING_GROUPS
from olmo_rl.types import NO_VERDICT
from tests.rewards.test_scorer import MINE, eventually, is_running, started


def outcomes(episodes):
    return [(episode.reward, episode.masked, episode.fault) for episode in episodes]


def test_a_failure_among_negative_rewards_is_masked_unless_a_setting_restores_zero():
    texts = ["-1", "raise", "nothing", "-0.5"]
    with started(mask_truncated=True) as session:
        episodes = session.score(texts, lengths=[1, 1, 10, 1])
        assert outcomes(episodes) == [(-1, None, None), *[(0, NO_VERDICT, "error")] * 2, (-0.5, None, None)]
        assert not session.score(["raise"], ["math", "obey"])[0].has_reward
        for _ in range(MAX_FAILING_GROUPS + 1):  # Having no verdict to give is no bug.
            session.score(["nothing"])
    with started(on_fault="zero") as session:
        assert outcomes(session.score(texts)) == [(-1, None, None), *[(0, None, "error")] * 2, (-0.5, None, None)]


def test_a_completion_that_exhausts_a_built_in_verifier_is_wrong(monkeypatch):
    # No known answer makes `math` hang, so the pool is told that a function that does is built in.
    with started(timeout=0.3, memory_mb=256) as session:
        monkeypatch.setattr(pool, "TEXT", built_in.TEXT | {f"{MINE}:obey": None})
        episodes = session.score(["hang", "hoard", "sleep 0.8"])
    # Its limit is on CPU time, so waiting, as on a loaded machine, costs nothing.
    assert outcomes(episodes) == [(0, None, "timeout"), (0, None, "crash"), (1, None, None)]


def test_a_stopped_worker_costs_no_sample():
    with started(timeout=1.0, load_timeout=600) as session:
        [pid] = session.scorer.registry.pool.pids
        os.kill(pid, signal.SIGSTOP)
        assert session.rewards(["1", "2"]) == [1, 2] and not is_running(pid)


def test_a_verifier_that_hangs_while_loading_is_named(tmp_path):
    (tmp_path / "v.py").write_text("import time\ntime.sleep(600)")
    with (
        pytest.raises(RunError, match="'v' did not load in time.*load_timeout"),
        started(verifiers={"v": f"{tmp_path}/v.py:f"}, load_timeout=1.0),
    ):
        pass


def test_a_verifiers_daemon_ends_with_the_run():
    with started(verifiers={"daemon": f"{MINE}:start_daemon"}) as session:
        daemon = int(session.rewards([""], ["daemon"])[0])
        assert is_running(daemon)
    eventually(lambda: not is_running(daemon))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_verdicts_need_no_room_on_any_disk():
    with started() as session:
        assert session.rewards(["1"]) == [1]
        [pid] = session.scorer.registry.pool.pids
        assert [file.path for file in psutil.Process(pid).open_files() if file.mode != "r"] == []
        assert any("memfd:journal" in os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd"))


def test_a_prompt_can_open_the_thinking_that_never_ends():
    tokenizer = load_tokenizer("tiny")
    texts = [r"Maybe \boxed{12}. Let me check", r"Hm.</think>\boxed{12}"]
    with started(tokenizer, verifiers={"size": lambda completion, _: len(completion)}) as session:
        for prompt, rewards in [("Go.\n<think>\n", [0, 1]), ("Use <think> tags.", [1, 1])]:
            tokens = tuple(tokenizer.encode(prompt, add_special_tokens=False))
            assert session.rewards(texts, ["math"], tokens=tokens) == rewards
            assert session.rewards(["abc"], ["size"], tokens=tokens) == [3]


def test_async_code_that_fails_costs_only_its_own_sample():
    async def three_groups():
        return await asyncio.gather(*map(session.group, [["1", "wait"], ["segfault", "2"], ["raise", "3"]]))

    with started(verifiers={"obey": f"{MINE}:obey_async"}, timeout=1.0) as session:
        assert [episode.fault or episode.reward for episode in session.score(["wait", "4"])] == ["timeout", 4]
        groups = session.run(three_groups())
        found = [episode.fault or episode.reward for group in groups for episode in group]
        assert found == [1, "timeout", "crash", 2, "error", 3]
        assert [episode.fault or episode.reward for episode in session.score(["hang", "5"])] == ["timeout", 5]

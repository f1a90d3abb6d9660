"""When one rank fails, all end, and the first cause is the last thing that each prints."""

import subprocess
import sys

import psutil
import pytest
import torch

from olmo_rl.distributed import watchdog
from olmo_rl.store.ending import read_ending
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.witness import read_witness_record
from olmo_rl.train import policy_batch
from tests.conftest import ROOT
from tests.jobs import assert_whole, is_gone, metric, mishap, train_tiny, verifier, wait_until, weights_of
from tests.ranks import free_port


def last_message(job, rank):
    return job.output(rank).rpartition("olmo-rl: error:")[2]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_raises(tmp_path, culprit):
    job = train_tiny(tmp_path / "run", mishap("raise", "pre_step", 2, culprit), ranks=2)
    assert job.wait() == [1, 1]
    assert f"Rank {culprit} failed" in last_message(job, 1 - culprit)
    assert all(job.output(rank).rstrip().endswith("KeyError: 'the first cause'") for rank in range(2))


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_is_killed_and_leaves_no_process_behind(tmp_path, culprit):
    job = train_tiny(tmp_path / "run", mishap("hang", "post_step", 2, culprit), ranks=2)
    wait_until(RunFolder(tmp_path / "run").rollouts(2).exists)
    children = psutil.Process(job.processes[0].pid).children(recursive=True)
    job.processes[culprit].kill()
    assert job.wait(60)[1 - culprit] == 1
    assert "died" in last_message(job, 1 - culprit)
    assert children
    wait_until(lambda: all(is_gone(child.pid) for child in children), 30)


def be_impatient():
    watchdog.SILENCE_SECONDS = 6


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_freezes(tmp_path, culprit):
    job = train_tiny(tmp_path / "run", mishap("SIGSTOP", "post_step", 2, culprit), ranks=2, prepare=be_impatient)
    try:
        job.processes[1 - culprit].join(100)
        assert job.processes[1 - culprit].exitcode == 1
        assert f"Rank {culprit} died or froze" in last_message(job, 1 - culprit)
    finally:
        job.kill()


def test_the_watchdog_names_the_stuck_rank_and_phase_and_dumps_stacks(tmp_path):
    flags = [mishap("hang", "post_step", 2, rank=1), "--train_module.watchdog_seconds=10"]
    job = train_tiny(tmp_path / "run", *flags, ranks=2)
    assert job.wait() == [1, 1]
    assert all("Rank 1 is stuck while running callbacks" in last_message(job, rank) for rank in range(2))
    assert "in _strike" in job.output(1)
    ending = read_ending(tmp_path / "run")
    assert ending.outcome == "failed" and "Rank 1 is stuck" in ending.reason


def test_a_slow_batch_or_evaluation_is_no_error(tmp_path):
    flags = [verifier("slow"), "--data_loader.rewards.workers=1", "--train_module.watchdog_seconds=7", "--steps=1"]
    flags += ["--no-active-sampling", "--data_loader.samples_per_prompt=4", "--eval.verifier=digits"]
    flags += ["--eval.sets.digits={path: 'olmo_rl.recipes.tasks:digit_requests', count: 15}"]
    train_tiny(tmp_path / "run", *flags, ranks=2).succeed()
    assert metric(tmp_path / "run", "eval/pass_at_k")


def test_under_torchrun_the_first_cause_comes_last(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = ["-m", "olmo_rl", "train", "tiny", f"--save-folder={tmp_path}", mishap("raise", "post_step", 2, rank=1)]
    result = subprocess.run(launcher + command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode != 0
    assert "the first cause" in "".join(result.stderr.splitlines()[-5:])


def test_a_verifier_that_returns_nan_stops_the_run_after_a_save(tmp_path):
    job = train_tiny(tmp_path / "run", verifier("not_a_number"), ranks=2)
    assert job.wait() == [1, 1]
    assert all("failed on row" in last_message(job, rank) for rank in range(2))
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [0]


def spoil_one_sample():
    original = policy_batch._sequences
    policy_batch._sequences = lambda sample, weight: original(sample, float("inf") if sample.id == "5.3" else weight)


def test_a_non_finite_step_is_skipped_everywhere_and_names_its_sample(tmp_path):
    run = tmp_path / "run"
    flags = ["--steps=3", "--max-staleness=0", "--no-active-sampling", "--train_module.loss.kl_weight=0.1"]
    job = train_tiny(run, *flags, ranks=2, prepare=spoil_one_sample).succeed()
    assert metric(run, "optim/skipped_updates") == [0, 1, 0]
    assert "Samples responsible: 5.3." in job.output()
    record = read_witness_record(RunFolder(run).witness(2))
    assert record.culprits == ["5.3"] and record.visits == []
    assert metric(run, "batch/non_finite_episodes") == [0, 0, 0]
    assert all(torch.isfinite(tensor).all() for tensor in weights_of(run).values())
    assert_whole(run, 3)

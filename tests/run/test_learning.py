"""Whole runs of the tiny recipe."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from tests.conftest import ROOT
from tests.jobs import (
    EVAL,
    STAGGERED,
    Job,
    assert_learned,
    assert_whole,
    metric,
    same_weights,
    train_tiny,
    verifier,
    weights_of,
)

OPEN_INSTRUCT_METRICS = """scores objective/verifiable_reward val/sequence_lengths val/stop_rate batch/filtered_prompts
loss/policy_avg policy/clipfrac_avg policy/entropy_avg optim/grad_norm debug/vllm_vs_local_logprob_diff_mean
time/weight_sync time/trainer_waiting_for_data""".split()  # noqa: SIM905


@pytest.mark.parametrize("ranks", [1, 2])
def test_reward_rises_and_a_replay_gives_the_same_bits(tmp_path, ranks):
    run, again, other = tmp_path / "run", tmp_path / "again", tmp_path / "other"
    flags = ["--steps=16", "--max-staleness=2", "--data_loader.engine.take_turns=false", STAGGERED]
    train_tiny(run, *flags, ranks=ranks).succeed()
    steps = len(metric(run, "step"))
    assert_learned(run)
    assert_whole(run, steps)
    assert max(metric(run, "batch/staleness_max")) > 0
    assert all(None not in metric(run, name) for name in OPEN_INSTRUCT_METRICS)

    Job(again, "replay", run, ranks=ranks).succeed()
    assert same_weights(run, again)
    assert_whole(again, steps)
    Job(other, "replay", run, "--train_module.advantages=standard").succeed()
    assert not same_weights(run, other)
    assert Job(other, "replay", run).wait() == Job(run, "replay", again).wait() == [2]


@pytest.mark.parametrize("flags", [[], ["--lora-rank=4", "--train_module.loss.kl_weight=0.01"]], ids=["full", "lora"])
def test_on_policy_the_engine_and_the_learner_agree(tmp_path, flags):
    run = tmp_path / "run"
    precision = ["--train_module.precision=float32", "--data_loader.engine.precision=float32"]
    train_tiny(run, "--steps=4", "--max-staleness=0", "--data_loader.temperature=0.7", *precision, *flags).succeed()
    assert max(metric(run, "debug/vllm_vs_local_logprob_diff_mean")) < 1e-5
    assert metric(run, "batch/staleness_max") == [0] * 4
    assert_whole(run, 4)


def test_evaluation_sees_one_version_and_changes_no_weight(tmp_path):
    plain, evaluated = tmp_path / "plain", tmp_path / "evaluated"
    train_tiny(plain, "--steps=5", "--max-staleness=0").succeed()
    job = train_tiny(evaluated, "--steps=5", "--max-staleness=0", *EVAL).succeed()
    assert same_weights(plain, evaluated)
    assert "also in the training data" in job.output()
    assert sorted(path.name for path in (evaluated / "eval").iterdir()) == [f"step00000{n}" for n in (0, 2, 4, 5)]
    rows = map(json.loads, (evaluated / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "eval/pass_at_k" in row] == [2, 4, 5]


@pytest.mark.parametrize(("precision", "other"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_exports_hold_the_weights_that_were_computed_with_and_their_template(tmp_path, precision, other):
    run = tmp_path / "run"
    flags = ["--steps=3", "--trainer.callbacks.export.every=2", f"--train_module.precision={precision}"]
    train_tiny(run, *flags).succeed()
    masters = weights_of(run)
    assert not any(torch.equal(value, value.bfloat16().float()) for value in masters.values())
    assert sorted(path.name for path in (run / "hf").iterdir()) == ["step000002", "step000003"]
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert main(["export", str(run), str(tmp_path / "out")]) == 2
    for folder in (tmp_path / "out", run / "hf" / "step000003"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        for name, value in masters.items():
            assert torch.equal(model.state_dict()[name], value.to(getattr(torch, precision)).float())
        assert "hi" in AutoTokenizer.from_pretrained(folder).apply_chat_template(
            [{"role": "user", "content": "hi"}], tokenize=False
        )
    resumed = train_tiny(run, "--steps=4", f"--train_module.precision={other}").succeed()
    assert f"set train_module.precision={precision}" in resumed.output()


def test_a_run_with_no_signal_saves_and_explains(tmp_path):
    job = train_tiny(tmp_path / "run", verifier("always_wrong"), "--data_loader.max_useless_groups=9", ranks=2)
    assert job.wait() == [1, 1]
    assert "The last 9 groups gave nothing to learn from" in job.output() and "--max-tokens" in job.output()
    assert "Traceback" not in job.output()
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [0]


def test_a_solved_task_is_a_success(tmp_path):
    job = train_tiny(tmp_path / "run", verifier("always_right"), "--data_loader.max_useless_groups=9").succeed()
    assert "solved" in job.output()


def test_retired_prompts_never_return(tmp_path):
    run = tmp_path / "run"
    flags = ["--data_loader.retire_pass_rate=0.4", "--max-staleness=0", "--steps=100", "--train_module.optim.lr=0"]
    assert "solved" in train_tiny(run, verifier("right_when_odd"), *flags).succeed().output()
    folder, retired = RunFolder(run), set()
    for step in folder.rollout_steps():
        groups = read_groups(folder.rollouts(step), StepRollouts).trained
        assert not retired & {group.prompt.id for group in groups}
        retired |= {group.prompt.id for group in groups if sum(e.correct for e in group.episodes) >= 4}
    assert len(retired) > 50


def test_top_p_is_warned_about(tmp_path):
    assert "top_p is 0.9" in train_tiny(tmp_path / "run", "--steps=1", "--data_loader.top_p=0.9").succeed().output()


def test_the_plain_olmo_core_script_learns(tmp_path):
    script = ROOT / "scripts" / "train_with_olmo_core.py"
    subprocess.run([sys.executable, script, tmp_path / "run"], check=True, timeout=200, capture_output=True)
    assert_learned(tmp_path / "run")
    assert main(["audit", str(tmp_path / "run")]) == 0

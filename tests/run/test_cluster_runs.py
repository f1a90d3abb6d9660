"""The tiny recipe on other engines, and the soak."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.engines.vllm_on_cpu import ENVIRONMENT, OVERRIDES
from tests.jobs import assert_learned, assert_whole, metric, mishap, train_tiny

VLLM = [flag.replace("--engine.", "--data_loader.engine.") for flag in OVERRIDES]


def test_reward_rises_with_vllm_across_a_resume_from_two_torch_engines(tmp_path):
    run = tmp_path / "run"
    flags = ["--steps=15", "--train_module.precision=float32"]
    assert train_tiny(run, *flags, "--data_loader.engine.count=2", mishap("SIGTERM", "post_step", 2)).wait() == [143]
    assert metric(run, "scores")[-1] < 0.2
    train_tiny(run, *flags, *VLLM, environment=ENVIRONMENT).succeed(280)
    assert_learned(run)
    assert_whole(run, 15)


@pytest.mark.parametrize(
    "faults, calm_steps",
    [
        pytest.param(5, 30, marks=pytest.mark.timeout(600)),
        pytest.param(50, 300, marks=[pytest.mark.full, pytest.mark.timeout(3600)]),
    ],
)
def test_soak(tmp_path, faults, calm_steps):
    command = [sys.executable, ROOT / "scripts" / "soak.py", f"--faults={faults}", f"--calm-steps={calm_steps}"]
    result = subprocess.run([*command, f"--save-folder={tmp_path}/run"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr + (tmp_path / "run.log").read_text()[-3000:]
    assert sum(json.loads(result.stdout)["faults"].values()) == faults

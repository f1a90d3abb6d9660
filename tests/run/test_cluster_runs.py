"""The tiny recipe on other engines, and the soak."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from olmo_rl.cli.main import main
from tests.conftest import ROOT
from tests.engines.vllm_on_cpu import ENVIRONMENT, OVERRIDES, VLLM_ARGS
from tests.jobs import assert_learned, assert_whole, metric, mishap, train_tiny

VLLM = [flag.replace("--engine.", "--data_loader.engine.") for flag in OVERRIDES]
GPU_VLLM = "--data_loader.engine.kind=vllm"
BUDGET = ["--train_module.compile_model", "--train_module.ac_config={mode: budget, activation_memory_budget: 0.5}"]


def test_reward_rises_with_vllm_across_a_resume_from_two_torch_engines(tmp_path):
    run = tmp_path / "run"
    flags = ["--steps=15", "--train_module.precision=float32"]
    assert train_tiny(run, *flags, "--data_loader.engine.count=2", mishap("SIGTERM", "post_step", 2)).wait() == [143]
    assert metric(run, "scores")[-1] < 0.2
    train_tiny(run, *flags, *VLLM, environment=ENVIRONMENT).succeed(280)
    assert_learned(run)
    assert_whole(run, 15)


def test_an_export_chats_in_vllm(tmp_path):
    train_tiny(tmp_path / "run", "--steps=16").succeed()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    code = f"""
from vllm import LLM, SamplingParams
llm = LLM({str(tmp_path / "out")!r}, dtype="float32", max_model_len=128, **{VLLM_ARGS!r})
(reply,) = llm.chat([dict(role="user", content="Digits 3!")], SamplingParams(temperature=0, max_tokens=8))
print(reply.outputs[0].text, file=open("reply", "w"))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True, timeout=250)
    assert (tmp_path / "reply").read_text().strip().isdigit()


@pytest.mark.parametrize(
    "faults, calm_steps",
    [
        pytest.param(9, 30, marks=[pytest.mark.full, pytest.mark.timeout(900)]),
        pytest.param(200, 300, marks=[pytest.mark.full, pytest.mark.timeout(3600)]),
    ],
)
def test_soak(tmp_path, faults, calm_steps):
    command = [sys.executable, ROOT / "scripts" / "soak.py", f"--faults={faults}", f"--calm-steps={calm_steps}"]
    result = subprocess.run([*command, f"--save-folder={tmp_path}/run"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr + (tmp_path / "run.log").read_text()[-3000:]
    print(result.stdout)
    assert sum(json.loads(result.stdout)["faults"].values()) == faults


@pytest.mark.gpu
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "ranks, gpus, flags",
    [
        pytest.param(1, 1, [], id="embedded engine"),
        pytest.param(2, 2, [*BUDGET, "--train_module.cp_config.degree=2"], id="FSDP with context parallelism"),
        pytest.param(1, 1, [GPU_VLLM, "--data_loader.engine.take_turns=true", *BUDGET], id="vLLM on the same GPU"),
        pytest.param(2, 3, [GPU_VLLM, "--data_loader.engine.ray=true", *BUDGET], id="FSDP, and vLLM on Ray"),
    ],
)
def test_reward_rises_on_gpus_across_a_resume(tmp_path, ranks, gpus, flags):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    if GPU_VLLM in flags and not all(map(find_spec, ["vllm", "ray"] if ranks > 1 else ["vllm"])):
        pytest.skip("needs vLLM, and for several ranks Ray")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command += ["-m", "olmo_rl", "train", "tiny", f"--save-folder={tmp_path}", *flags]
    for steps in (4, 15):
        subprocess.run([*command, f"--steps={steps}"], check=True)
    assert_learned(tmp_path)
    assert_whole(tmp_path, 15)

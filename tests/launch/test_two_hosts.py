"""The main job: two FSDP learners on one host and vLLM on Ray on another, preempted once."""

import contextlib
import json
import signal
import time

import psutil
import pytest
from huggingface_hub import snapshot_download

from olmo_rl.cli.main import main
from tests.engines.vllm_on_cpu import ENVIRONMENT, VLLM_ARGS
from tests.launch.hosts import processes_on, two_hosts

pytestmark = pytest.mark.full

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Neither model solves a problem in a short reply, so this is what differs within a group.
LETTERS = "def letters(text, truth):\n    return sum(map(str.isalpha, text)) / 64\n"
STEPS = 4


def submit(launch, tmp_path, model, train, held_out, max_tokens):
    (tmp_path / "rewards.py").write_text(LETTERS)
    # On a CPU, vLLM fails when it splits the prompt of a seeded request over two steps.
    vllm_args = VLLM_ARGS | {"max_num_batched_tokens": 32768, "kv_cache_memory_bytes": 2**29}
    settings = {
        "dataset": {"sources": [str(train)], "verifier": ["gsm8k", "letters"], "max_prompt_tokens": 1024},
        "data_loader": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_tokens": max_tokens, "max_staleness": 1},
        # No stalled engine is replaced within Beaker's five minutes, so a save that waited for one would be lost.
        "data_loader.engine": {"count": 1, "precision": "float32", "vllm_args": vllm_args, "stall_seconds": 1000},
        "data_loader.rewards": {"verifiers": {"letters": "rewards.py:letters"}, "workers": 1},
        "train_module": {"pack_tokens": 1024, "precision": "float32"},
        "eval": {"sets.aime2025": str(held_out), "samples": 1},
        "launch": {"gpus": 0, "nodes": 2, "learners": [2], "weka.data": str(tmp_path / "weka")},
        "launch.env": ENVIRONMENT | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
    }
    flags = ["--launch.weka={}", "--eval.sets={}"]
    for section, values in settings.items():
        for key, value in values.items():
            flags.append(f"--{section}.{key}={value if isinstance(value, str) else json.dumps(value)}")
    launch("qwen3-4b-dapo-math", f"--model={model}", f"--steps={STEPS}", "--no-active-sampling", *flags)


def running(host, module):
    found = []
    for pid in processes_on(host):
        with contextlib.suppress(psutil.Error):
            if module in psutil.Process(pid).cmdline():
                found.append(psutil.Process(pid))
    return found


def preempt_and_resume(container, problems, timeout):
    run = container.save_folder
    with two_hosts() as hosts:
        with container.start(hosts) as job:
            job.until(lambda: len(container.metrics()) >= 1, timeout)
            engines = running(hosts[1], "olmo_rl.engines.remote.host")
            assert engines and not running(hosts[0], "olmo_rl.engines.remote.host")
            for engine in engines:
                engine.send_signal(signal.SIGSTOP)
            preempted = time.monotonic()
            for replica in job.processes:
                replica.terminate()
            assert job.statuses(timeout) == [143, 143]
            print(f"Saved and ended {time.monotonic() - preempted:.0f} s after SIGTERM")
            assert "out of time" not in job.output()
        before = container.metrics()
        assert before[-1]["step"] < STEPS and (run / f"step{before[-1]['step']}/.metadata.json").exists()

        with container.start(hosts) as job:
            assert job.statuses(timeout) == [0, 0]
            assert "installing" not in job.output()
    rows = container.metrics()
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert [row["scores"] for row in rows[: len(before)]] == [row["scores"] for row in before]
    assert all(row["optim/grad_norm"] > 0 and row["debug/vllm_vs_local_logprob_diff_mean"] < 0.01 for row in rows)
    summaries = [json.loads(file.read_text()) for file in run.glob("eval/step*/aime2025/summary.json")]
    assert [summary["problems"] for summary in summaries] == [problems, problems]
    assert main(["audit", str(run)]) == 0


@pytest.fixture(autouse=True)
def as_on_a_cluster(monkeypatch):
    pytest.importorskip("ray")
    pytest.importorskip("vllm")
    for name in ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.delenv(name)  # These keep other tests on loopback. Here the namespaces do that.


@pytest.mark.timeout(1500)
def test_a_tiny_model(launch, container, tmp_path):
    for name, count in (("train", 16), ("held_out", 2)):
        rows = [{"question": f"{name}: what is {n} + {count}?", "answer": str(n + count)} for n in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    submit(launch, tmp_path, "tiny-qwen3", "train.jsonl", "held_out.jsonl", max_tokens=48)
    preempt_and_resume(container, problems=2, timeout=600)


@pytest.mark.timeout(3600)
def test_smollm2_on_gsm8k_evaluating_on_aime(launch, container, tmp_path, shared):
    # The hosts reach no hub, so the model is in the cache on Weka, as after any earlier job.
    cache = tmp_path / "weka/olmo-rl/ada/huggingface/hub"
    snapshot_download(SMOLLM, cache_dir=cache, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    submit(launch, tmp_path, SMOLLM, shared / "data/gsm8k_train.jsonl", shared / "data/aime_2025.jsonl", max_tokens=16)
    preempt_and_resume(container, problems=30, timeout=1500)

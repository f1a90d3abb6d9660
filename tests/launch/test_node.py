"""How replicas end together. The learners here are small scripts under the real torchrun."""

import json
import signal
import socket
import sys

import pytest

from olmo_rl.launch.commands import judge_server
from olmo_rl.nn.hub import model_folder
from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.run.overrides import override
from tests.engines.vllm_on_cpu import ENVIRONMENT, VLLM_ARGS
from tests.launch.replicas import Replicas

NODE = """
import json, os, pathlib, sys
from olmo_rl.launch.node import manifest, replicas, supervisor
supervisor.FAILURE_SECONDS = 2
replicas.JOIN_SECONDS = float(os.environ.get("JOIN_SECONDS", 100))
rank, count = int(os.environ["BEAKER_REPLICA_RANK"]), int(os.environ.get("EXPECTED", 2))
judge = manifest.Judge(1, json.loads(os.environ["JUDGE"]), "KEY") if "JUDGE" in os.environ else None
job = manifest.Manifest("train", json.loads(sys.argv[1]), gpus=int(os.environ.get("GPUS", 0)), judge=judge)
peers = replicas.Replicas(rank, count, "127.0.0.1")
sys.exit(supervisor.NodeSupervisor(peers, job, ["learner.py"], pathlib.Path()).run())
"""
MEETING = ".replicas-job.json"
LEARNER = """
import os, pathlib, signal, sys, time
rank = os.environ["RANK"]
def save(*_):
    pathlib.Path(f"saved{rank}").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, signal.SIG_IGN if os.environ.get("STUCK") else save)
pathlib.Path(f"ready{rank}").touch()
while not os.path.exists(f"fail{rank}"):
    time.sleep(0.05)
sys.exit(3)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "learner.py").write_text(LEARNER)
    return lambda learners, count=2, **variables: Replicas(
        [sys.executable, "-c", NODE, json.dumps(learners)], count, tmp_path, **variables
    )


def test_the_loss_of_a_node_of_engines_makes_the_learners_save(start, tmp_path):
    with socket.socket() as old:
        old.bind(("127.0.0.1", 0))
        (tmp_path / MEETING).write_text(json.dumps(["of a killed leader", old.getsockname()[1], 1, 1]))
        with start([2], count=3, EXPECTED="3") as job:
            job.until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
            job.processes[1].kill()
            assert job.statuses() == [1, -signal.SIGKILL, 1]
    assert list(tmp_path.glob("saved*")) and not (tmp_path / MEETING).exists()


def test_a_failed_learner_ends_every_replica_even_one_that_is_stuck(start, tmp_path):
    with start([1, 1], STUCK="1") as job:
        job.until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        (tmp_path / "fail1").touch()
        assert job.statuses() == [1, 1]
        assert "replica 1 failed" in job.output() and "another replica failed" in job.output()


def test_a_replica_that_never_comes(start, tmp_path):
    with start([1], count=1, JOIN_SECONDS="0.3") as job:
        assert job.statuses() == [1] and "did not meet" in job.output()
    with start([1], count=1) as job:
        job.until(lambda: (tmp_path / MEETING).exists())
        assert (tmp_path / MEETING).stat().st_mode & 0o077 == 0
        job.processes[0].send_signal(signal.SIGINT)
        assert job.statuses() == [130]
    assert not list(tmp_path.glob("ready*"))


def test_gpus_that_pytorch_cannot_use_start_no_learner(start, tmp_path):
    with start([1], count=1, EXPECTED="1", GPUS="1", CUDA_VISIBLE_DEVICES="-1") as job:
        assert job.statuses() == [1] and "a GPU that PyTorch cannot use" in job.output()
    assert not list(tmp_path.glob("ready*"))


ASKS_THE_JUDGE = """
import os, openai
url, key = os.environ["OLMO_RL_JUDGE_URL"], os.environ["KEY"]
(model,) = openai.OpenAI(base_url=url, api_key=key).models.list()
chat = dict(model=model.id, messages=[dict(role="user", content="Well?")], max_tokens=3)
print("tokens:", openai.OpenAI(base_url=url, api_key=key).chat.completions.create(**chat).usage.completion_tokens)
try:
    openai.OpenAI(base_url=url, api_key="wrong").chat.completions.create(**chat)
except openai.AuthenticationError:
    print("refused at", url)
"""


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_last_node_serves_the_judge_to_the_learners(start, tmp_path):
    pytest.importorskip("vllm")
    (tmp_path / "learner.py").write_text(ASKS_THE_JUDGE)
    judge = {"model": str(model_folder("tiny-qwen3")), "context_tokens": 512, "max_tokens": 8}
    server = {"vllm_args": VLLM_ARGS | {"dtype": "float32"}}
    config = override(load_recipe("tiny"), {"data_loader.rewards.judge": judge, "launch.judge": server})
    with start([1], JUDGE=json.dumps(judge_server(config).arguments), **ENVIRONMENT) as job:
        assert job.statuses(800) == [0, 0]
        assert "tokens: 3" in job.output() and "refused at http://127.0.0.1:" in job.output()
    assert not list(tmp_path.glob(".judge*"))

"""How replicas end together. The learners here are small scripts under the real torchrun."""

import json
import signal
import socket
import sys

import pytest

from tests.launch.replicas import Replicas

NODE = """
import json, os, pathlib, sys
from olmo_rl.launch import node, replicas
node.FAILURE_SECONDS = 2
replicas.JOIN_SECONDS = float(os.environ.get("JOIN_SECONDS", 100))
rank, count = int(os.environ["BEAKER_REPLICA_RANK"]), int(os.environ.get("EXPECTED", 2))
job = node.Node(replicas.Replicas(rank, count, "127.0.0.1"), json.loads(sys.argv[1]), False, ["learner.py"])
sys.exit(job.run(pathlib.Path("meeting.json")))
"""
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
        (tmp_path / "meeting.json").write_text(json.dumps(["of a killed leader", old.getsockname()[1], 1, 1]))
        with start([2], count=3, EXPECTED="3") as job:
            job.until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
            job.processes[1].kill()
            assert job.statuses() == [1, -signal.SIGKILL, 1]
    assert list(tmp_path.glob("saved*")) and not (tmp_path / "meeting.json").exists()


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
        job.until(lambda: (tmp_path / "meeting.json").exists())
        assert (tmp_path / "meeting.json").stat().st_mode & 0o077 == 0
        job.processes[0].send_signal(signal.SIGINT)
        assert job.statuses() == [130]
    assert not list(tmp_path.glob("ready*"))

import json
import subprocess
import sys

import pytest

from olmo_rl.cli.main import main
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.learner.core import Learner
from tests.ranks import run_ranks

LINKS = [
    *("driver", "kernels", "collective", "data", "learner", "save folder"),
    *("verifiers", "engine start", "log-probs", "weight update"),
]


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, recipe="tiny", fails=None):
        """Returns what the last link that was tried found."""
        status = main(["doctor", recipe, *flags])
        out, err = capsys.readouterr()
        report = json.loads(out)
        assert (status, report["first_failure"]) == (int(fails is not None), fails), err
        tried = [link for link in report["links"] if link["status"] != "not tried"]
        assert [link["name"] for link in tried] == LINKS[: len(tried)] and (fails or "hold") in err.splitlines()[-1]
        return tried[-1]

    return run


def test_every_link_holds_on_a_cpu_and_nothing_is_left(doctor, tmp_path):
    assert doctor()["name"] == LINKS[-1]
    assert not list(tmp_path.iterdir())


def examine_on_each_rank(folder):
    return main(["doctor", "tiny", f"--save-folder={folder}"])


def test_every_link_holds_on_two_ranks(tmp_path):
    assert run_ranks(examine_on_each_rank, 2, tmp_path / "run") == [0, 0]


def test_a_reward_model_needs_no_engine(doctor, tmp_path):
    rows = [{"prompt": str(number), "chosen": "b", "rejected": "c"} for number in range(20)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    assert doctor("--model=tiny", "--data=pairs.json", recipe="reward-model")["name"] == "save folder"


def test_gpus_that_were_assigned_and_cannot_be_used(doctor, monkeypatch):
    monkeypatch.setenv("BEAKER_ASSIGNED_GPU_COUNT", "8")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "driver" in doctor(fails="driver")["detail"]


def test_a_save_folder_that_cannot_be_made(doctor, tmp_path):
    (tmp_path / "file").touch()
    assert "--save-folder" in doctor("--save-folder=file/run", fails="save folder")["detail"]


def test_a_verifier_that_raises(doctor, tmp_path):
    (tmp_path / "mine.py").write_text("def score(completion, ground_truth):\n    return 1 / 0\n")
    assert "digits" in doctor("--data_loader.rewards.verifiers.digits=mine.py:score", fails="verifiers")["detail"]


def test_an_engine_that_computes_another_model(doctor, monkeypatch):
    forward = Learner.forward
    monkeypatch.setattr(Learner, "forward", lambda self, data: forward(self, data, temperature=0.2))
    assert "differ from the learner's" in doctor(fails="log-probs")["detail"]


def test_an_engine_that_ignores_an_update(doctor, monkeypatch):
    publish = TorchEngine.publish

    def publish_only_the_first(self, version, weights):
        if version == 0:
            publish(self, version, weights)
        else:
            list(weights.tensors())

    monkeypatch.setattr(TorchEngine, "publish", publish_only_the_first)
    assert "the old ones" in doctor(fails="weight update")["detail"]


HANGS = """
import threading
from olmo_rl.doctor.chain import Link, try_links
try_links([Link("first", lambda: "Fine."), Link("second", threading.Event().wait, 0.1), Link("third", str)], print)
"""


def test_a_link_that_hangs_is_named():
    result = subprocess.run([sys.executable, "-c", HANGS], capture_output=True, text=True, timeout=120)
    statuses = [link["status"] for link in json.loads(result.stdout)["links"]]
    assert (result.returncode, statuses) == (1, ["passed", "failed", "not tried"]) and "hangs" in result.stderr

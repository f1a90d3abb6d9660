"""Runs the command that the stand-in server was given, in an image that has the dependencies but no olmo-rl."""

import importlib.util
import json
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path
from statistics import fmean

import pytest

from olmo_rl.cli.main import main
from tests.launch.replicas import Replicas

RECIPE = """
import os
import time
from dataclasses import dataclass
from pathlib import Path

from olmo_core.train.callbacks import Callback

import wording
from olmo_rl.recipes.laptop import tiny


@dataclass
class Whereabouts(Callback):
    def pre_train(self):
        import olmo_rl

        Path(self.trainer.save_folder, wording.FILE).write_text(olmo_rl.__file__)

    def post_step(self):
        if self.step >= 3 and "AWAIT_PREEMPTION" in os.environ:
            time.sleep(1)


def recipe():
    config = tiny()
    config.trainer.callbacks["whereabouts"] = Whereabouts()
    return config
"""


@pytest.fixture
def scratch():
    """Shorter than `tmp_path`, since Unix sockets go in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.mark.timeout(600)
def test_two_replicas_learn_and_resume_after_preemption(launch, beaker, tmp_path, scratch):
    if not all(map(importlib.util.find_spec, ("ray", "wandb"))):
        pytest.skip("needs ray and wandb")
    home, weka, image = tmp_path / "home", tmp_path / "weka", tmp_path / "image"
    home.mkdir()
    (home / "mine.py").write_text(RECIPE)
    (home / "wording.py").write_text("FILE = 'package.txt'")
    launch(
        *(home / "mine.py", f"--launch.weka.data={weka}", "--launch.gpus=0", "--launch.learners=[1,1]"),
        *("--data_loader.engine.ray", "--steps=15", "--save-every=100", "--launch.env.OMP_NUM_THREADS=1"),
        *("--trainer.callbacks.wandb.enabled", "--launch.env.WANDB_MODE=offline"),
    )
    home.rename(tmp_path / "gone")

    venv.create(image)
    (packages,) = image.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert subprocess.run([image / "bin/python", "-Ic", "import olmo_rl.cli"], capture_output=True).returncode == 1

    (task,) = beaker.experiments["tiny"]["tasks"]
    (mount,) = (mount for mount in task["datasets"] if "beaker" in mount["source"])
    for name, content in beaker.datasets[mount["source"]["beaker"].removeprefix("ada/")].items():
        (tmp_path / name).write_bytes(content)
    # Only a container could put the dataset at its mount path.
    command = task["command"] + [
        str(tmp_path / Path(word).name) if Path(word).parent == Path(mount["mountPath"]) else word
        for word in task["arguments"]
    ]
    variables = {variable["name"]: variable["value"] for variable in task["envVars"]}
    variables |= {"PATH": f"{image}/bin:/usr/bin:/bin", "PIP_NO_INDEX": "1", "TMPDIR": scratch}
    run = weka / "olmo-rl/ada/runs/tiny"

    def metrics():
        text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
        return [row for row in map(json.loads, text.split("\n")[:-1]) if row["step"]]

    with Replicas(command, task["replicas"], tmp_path, **variables, AWAIT_PREEMPTION="1") as job:
        job.until(lambda: len(metrics()) >= 3)
        job.processes[1].terminate()
        assert job.statuses() == [143, 143]
    before = metrics()
    assert (run / f"step{before[-1]['step']}").is_dir() and before[-1]["step"] < 15

    with Replicas(command, task["replicas"], tmp_path, **variables) as job:
        assert job.statuses() == [0, 0]
    rows = metrics()
    assert [row["step"] for row in rows] == list(range(1, 16))
    assert all(old.items() <= new.items() for old, new in zip(before, rows, strict=False))  # It adds the time to load.
    assert fmean(row["scores"] for row in rows[-3:]) > fmean(row["scores"] for row in rows[:3]) + 0.3
    assert main(["audit", str(run)]) == 0
    assert Path((run / "package.txt").read_text()).is_relative_to(scratch)
    sessions = list({file.resolve() for file in run.rglob("run-*.wandb")})
    assert len(sessions) == 2 and sessions[0].name == sessions[1].name

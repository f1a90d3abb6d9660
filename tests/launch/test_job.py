"""Runs the command that the stand-in server was given."""

import contextlib
import importlib.util
import json
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from olmo_rl.cli.main import main
from tests.launch.stand_in import TOKEN
from tests.s3_server import keys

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


@pytest.mark.timeout(600)
def test_two_replicas_learn_and_resume_after_preemption(launch, beaker, container, tmp_path):
    if not all(map(importlib.util.find_spec, ("ray", "wandb"))):
        pytest.skip("needs ray and wandb")
    home, weka = tmp_path / "home", tmp_path / "weka"
    home.mkdir()
    (home / "launched.py").write_text(RECIPE)
    (home / "wording.py").write_text("FILE = 'package.txt'")
    launch(
        *(home / "launched.py", f"--launch.weka.data={weka}", "--launch.gpus=0", "--launch.learners=[1,1]"),
        *("--data_loader.engine.ray", "--steps=15", "--save-every=100", "--launch.env.OMP_NUM_THREADS=1"),
        *("--trainer.callbacks.wandb.enabled", "--launch.env.WANDB_MODE=offline", "--launch.description=Digits"),
    )
    home.rename(tmp_path / "gone")
    run, identity = container.save_folder, {"BEAKER_TOKEN": TOKEN, "BEAKER_WORKLOAD_ID": "job"}

    with container.start(AWAIT_PREEMPTION="1", **identity) as job:
        job.until(lambda: len(container.metrics()) >= 3)
        job.processes[1].terminate()
        assert job.statuses() == [143, 143]
        assert job.output().count("installing the job's packages") == 1
    before = container.metrics()
    assert (run / f"step{before[-1]['step']}").is_dir() and before[-1]["step"] < 15
    assert beaker.descriptions[-1] == f"[interrupted, step {before[-1]['step']} of 15] Digits"

    (run / "wandb-link.txt").write_text("LINK\n")  # An offline W&B run has none.
    with container.start(**identity) as job:
        assert job.statuses() == [0, 0]
        assert "installing" not in job.output()
    assert beaker.descriptions[-1] == "[finished, step 15 of 15] Digits LINK"
    rows = container.metrics()
    assert [row["step"] for row in rows] == list(range(1, 16))
    assert all(old.items() <= new.items() for old, new in zip(before, rows, strict=False))  # It adds the time to load.
    assert fmean(row["scores"] for row in rows[-3:]) > fmean(row["scores"] for row in rows[:3]) + 0.3
    assert main(["audit", str(run)]) == 0
    assert Path((run / "package.txt").read_text()).parent.parent.name == "lib"
    assert {file.name for file in run.glob("job-files/*/*.py")} >= {"launched.py", "wording.py"}
    assert (tmp_path / "root/.cache/torch/kernels").is_dir()
    sessions = list({file.resolve() for file in run.rglob("run-*.wandb")})
    assert len(sessions) == 2 and sessions[0].name == sessions[1].name


DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--launch.cuda=13"], "for CUDA 12.8, is too old for the job's CUDA 13. Launch with --launch.cuda=12"),
        (["--launch.gpus=2"], "finds only 1"),
    ],
)
def test_a_job_that_cannot_use_its_gpus_stops_before_it_installs(launch, container, tmp_path, flags, message):
    """The driver is a library that answers as jupiter's would."""
    compiled = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiled, input=DRIVER, text=True, check=True)
    launch("tiny", f"--launch.weka.data={tmp_path}/weka", *flags)
    with container.start(LD_LIBRARY_PATH=str(tmp_path)) as job:
        assert job.statuses() == [1] and message in job.output()
    assert not (tmp_path / "weka").exists()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_one_node_is_examined_trains_on_loopback_and_is_evaluated(launch, container, tmp_path, monkeypatch):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "1 + 1", "answer": 2}\n{"prompt": "2 + 2", "answer": 4}\n')
    job_flags = [f"--launch.weka.data={tmp_path}/weka", "--launch.gpus=0", "--launch.env.OMP_NUM_THREADS=1"]
    flags = ["tiny", *job_flags, "--launch.learners=2", "--steps=2", "--trainer.callbacks.export.every=1"]
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")  # The job itself must see to this.
    launch(*flags, "--doctor")
    with container.start() as job:
        assert job.statuses() == [0] and '"first_failure": null' in job.output()
    run = container.save_folder
    assert not list(run.iterdir())

    launch(*flags)
    with container.start() as job:
        addresses = set()
        job.until(lambda: addresses.update(listening(job)) or job.processes[0].poll() is not None)
        assert job.statuses() == [0] and addresses == {"127.0.0.1"}

    launch(*flags, "--eval", "sums.jsonl", "--eval.samples=3")
    with container.start() as job:
        assert job.statuses() == [0]
        lines = [json.loads(line) for line in job.output().splitlines() if line.startswith("{")]
    found = [(line["model"], line["problems"], line["samples"]) for line in lines]
    assert found == [("step000001", 2, 3), ("step000002", 2, 3)]
    assert len(list(run.glob("hf-eval/step*/sums*/samples.jsonl"))) == 2


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_job_with_no_weka_saves_at_a_url_and_resumes_in_a_new_container(launch, container, bucket, tmp_path):
    (tmp_path / "launched.py").write_text(RECIPE)
    (tmp_path / "wording.py").write_text("FILE = 'package.txt'")
    flags = [
        tmp_path / "launched.py",
        "--save-folder=s3://runs/a/run",
        "--launch.gpus=0",
        "--steps=8",
        "--save-every=2",
    ]
    flags.append("--launch.env.OMP_NUM_THREADS=1")
    assert "cannot be a URL" in launch(*flags, "--launch.learners=[1,1]", status=2)[1]
    launch(*flags)
    with container.start(AWAIT_PREEMPTION="1") as job:
        job.until(lambda: "step2/.metadata.json" in keys(bucket))
        job.processes[0].terminate()
        assert job.statuses() == [143]
    assert "step8/.metadata.json" not in keys(bucket) and "launch.json" in keys(bucket)
    shutil.rmtree(container.scratch / "olmo-rl-job")

    with container.start() as job:
        assert job.statuses() == [0] and "step 1/8" not in job.output() and "step 8/8" in job.output()
    metrics = bucket.get_object(Bucket="runs", Key="a/run/metrics.jsonl")["Body"].read().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == list(range(1, 9))
    launch(*flags, "--train_module.optim.lr=0.5")
    with container.start() as job:
        assert job.statuses() == [1] and "s3://runs/a/run holds a run with other settings" in job.output()
    launch(*flags, "--doctor")
    with container.start() as job:
        assert job.statuses() == [0] and "s3://runs/a/run can be written" in job.output()


def listening(job):
    addresses = set()
    for process in job.left():
        with contextlib.suppress(psutil.Error):
            addresses |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    return addresses

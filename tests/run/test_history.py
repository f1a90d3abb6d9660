"""A run knows what it is: what it began from, what changed at each resume, and where its files are."""

import json
import os
import shutil
from pathlib import Path

import pytest

from olmo_rl.cli.main import main
from olmo_rl.nn.tiny import tiny_folder
from olmo_rl.run.replay import _plan_legs
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.run_record import read_run_record
from tests.jobs import Job, assert_whole, metric, same_weights, train_tiny

SCHEDULE = ["--train_module.scheduler.type=linear_with_warmup", "--train_module.scheduler.warmup=0"]
SCHEDULE += ["--train_module.scheduler.alpha_f=0"]
FLAGS = ["--model=base", "--data=rows.jsonl", "--data_loader.rewards.verifiers.digits=mine.py:digits", *SCHEDULE]
FLAGS += ["--max-staleness=0", "--save-every=2", "--data_loader.prompts_per_step=2"]
CHANGED = ["--steps=4", "--train_module.optim.lr=0.004", "--train_module.loss.name=cispo"]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A project with relative paths, whose run took two steps and then two more under other settings."""
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(tiny_folder("tiny-qwen3"), project / "base")
    rows = [json.dumps({"prompt": f"Digits {n}!", "answer": 8}) for n in range(16)]
    (project / "rows.jsonl").write_text("\n".join(rows))
    (project / "mine.py").write_text("def digits(text, truth):\n    return sum(map(str.isdigit, text)) / truth\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        train_tiny(Path("run"), *FLAGS, "--steps=2").succeed()
        output = train_tiny(Path("run"), *FLAGS, *CHANGED).succeed().output()
    return project, output


@pytest.fixture
def project(resumed, tmp_path, monkeypatch):
    """A copy of that project, seen from another directory."""
    shutil.copytree(resumed[0], tmp_path / "moved")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "moved"


def test_a_resume_prints_and_stores_each_change(resumed):
    project, output = resumed
    changes = {
        "trainer.max_duration.value": [2, 4],
        "train_module.optim.lr": [0.01, 0.004],
        "train_module.loss.name": ["dapo", "cispo"],
    }
    record = read_run_record(RunFolder(project / "run"))
    assert [(stage.after_step, stage.changes) for stage in record.history] == [(0, {}), (2, changes)]
    assert "train_module.optim.lr: 0.01 -> 0.004" in output and 'loss.name: "dapo" -> "cispo"' in output
    # A line from 0.004 at step 0 to 0 at step 4.
    assert "warning: The learning-rate schedule now spans 4 steps" in output and "from 0 to 0.001" in output
    assert record.model_fingerprint and record.data_fingerprint and record.stop_tokens == [258]
    assert "<|im_start|>" in record.prompting["chat_template"] and record.prompting["date"]


def test_a_replay_follows_the_history_from_any_directory(project, tmp_path, monkeypatch):
    Job(tmp_path / "again", "replay", project / "run").succeed()
    assert metric(tmp_path / "again", "lr") == metric(project / "run", "lr") == pytest.approx([0.005, 0, 0.001, 0])
    monkeypatch.chdir(project)
    assert same_weights(tmp_path / "again", project / "run")
    assert_whole(tmp_path / "again", 4)


def test_a_replay_keeps_stages_apart_that_differ_only_in_how_the_model_computes(project):
    folder = RunFolder(project / "run")
    record = read_run_record(folder)
    first, second = record.history
    first.config = second.config | {"model": second.config["model"] | {"float32_head": True}}
    legs = _plan_legs(folder, record)
    assert [(leg.last_step, leg.config.model.float32_head) for leg in legs] == [(2, True), (4, False)]


def test_a_model_is_known_by_its_weights_and_not_by_its_name(project):
    run = project / "run"
    (project / "base").rename(project / "renamed")
    flags = ["train", run / "config.json", "--steps=5", f"--model={project}/renamed/."]
    Job(run, *flags).succeed()
    assert_whole(run, 5)
    job = Job(run, *flags, "--model.float32_head=true")
    assert job.wait() == [2] and "would have no effect" in job.output()
    Job(project / "again", "replay", run).succeed()  # Its earlier stages knew the model by a name that is gone.
    assert metric(project / "again", "lr") == metric(run, "lr")

    weights = project / "renamed" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    job = Job(run, *flags, "--steps=6")
    assert job.wait() == [2] and "whose weights are not those" in job.output()


def test_a_branch_goes_on_with_the_optimizer_and_the_place_in_the_data(project, tmp_path, monkeypatch):
    before = sorted(os.listdir(project / "run"))
    Job(tmp_path / "branch", "branch", project / "run" / "step2", *CHANGED).succeed()
    monkeypatch.chdir(project)
    assert same_weights(tmp_path / "branch", project / "run")
    assert metric(tmp_path / "branch", "scores") == metric(project / "run", "scores")
    assert_whole(tmp_path / "branch", 4)
    assert sorted(os.listdir(project / "run")) == before

    job = Job(project / "base", "branch", project / "run")
    assert job.wait() == [2] and "is not empty" in job.output()


@pytest.mark.parametrize("command", ["branch", "replay"])
def test_a_url_is_not_taken_for_a_local_folder(command, tmp_path, capsys):
    assert main([command, str(tmp_path), "--save-folder=s3://bucket/run"]) == 2
    assert "s3://bucket/run is a URL" in capsys.readouterr().err

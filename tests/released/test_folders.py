"""What a release wrote must keep opening, whole. Never regenerate an archive: add another beside it."""

import json
import os
import runpy
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from olmo_rl import Datum, LearnerConfig, ModelConfig
from olmo_rl.cli.main import main
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from tests.jobs import Job, assert_whole, metric, weights_of
from tests.ranks import CONTEXT

HERE = Path(__file__).parent
MADE_IN = "/tmp/release"


def unpack(archive, folder):
    with tarfile.open(HERE / archive) as file:
        file.extractall(folder, filter="data")


@pytest.fixture(params=["0.1.0.tar.gz"])
def release(request, tmp_path, monkeypatch):
    """The folders of `make_fixtures.py`, as if it had run in the working directory."""
    unpack(request.param, tmp_path)
    for name in ("evaluation/unfinished.json", "adapter/adapter_config.json", "replay/replay.json"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(MADE_IN, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_close(weights, stored):
    assert weights.keys() == stored.keys()
    for name, tensor in weights.items():
        # Another kind of CPU rounds differently, and Adam's first steps magnify that where a gradient is near 0.
        assert (tensor - stored[name]).abs().mean() < 1e-5


def resume(run, *flags):
    Job(run, "train", run / "config.json", *flags).succeed()


def test_a_plain_run_is_audited_reported_replayed_and_resumed(tmp_path):
    unpack("0.1.0-plain.tar.gz", tmp_path)
    run = tmp_path / "run"
    assert_whole(run, 2)
    assert main(["report", str(run)]) == 0
    scores = metric(run, "scores")

    Job(tmp_path / "replayed", "replay", run).succeed()
    assert_close(weights_of(tmp_path / "replayed"), weights_of(run))

    resume(run, "--steps=4", "--trainer.hard_stop=null")
    assert_whole(run, 4)
    assert metric(run, "scores")[:2] == scores


def test_an_asynchronous_run_goes_on_from_its_partial_rollouts(release):
    folder = RunFolder(release / "asynchronous")
    running = read_groups(folder.checkpoint(3) / LEDGER_FILE, SavedLedger).running
    assert any(e.completion.tokens and not e.completion.finish for group in running for e in group.episodes)

    resume(folder.path)
    assert_whole(folder.path, 5)
    trained = {group.id: group for step in (4, 5) for group in read_groups(folder.rollouts(step), StepRollouts).trained}
    for group in running:
        for old, new in zip(group.episodes, trained[group.id].episodes, strict=True):
            assert new.completion.tokens[: len(old.completion.tokens)] == old.completion.tokens

    # Its first steps are in one format and its last in another.
    Job(release / "again", "replay", folder.path).succeed()
    assert_close(weights_of(release / "again"), weights_of(folder.path))


def test_a_lora_run_is_exported_and_resumed(release):
    assert main(["export", "lora", "exported"]) == 0
    assert_close(load_file("exported/adapter_model.safetensors"), load_file("adapter/adapter_model.safetensors"))
    assert_close(weights_of(release / "lora"), load_file("lora/hf/step000002/model.safetensors"))
    resume(release / "lora", "--steps=3")
    assert_whole(release / "lora", 3)
    assert main(["report", "lora"]) == 0


def test_a_replay_is_audited_and_known_again(release):
    assert_whole(release / "replay", 2)
    stored = weights_of(release / "replay")
    command = ["replay", "lora", "--train_module.loss.name=cispo"]
    Job(Path("replay"), *command).succeed()
    Job(release / "fresh", *command).succeed()
    assert_close(weights_of(release / "fresh"), stored)


def test_a_reward_model_run_is_exported_and_resumed(release):
    assert main(["export", "reward-model", "exported"]) == 0
    assert_close(load_file("exported/model.safetensors"), load_file("reward-model/hf/step000002/model.safetensors"))
    resume(release / "reward-model", "--steps=4")
    assert len(metric(release / "reward-model", "train/loss")) == 4


def test_a_half_finished_evaluation_keeps_its_samples_and_tokens(release):
    samples = release / "evaluation" / "samples.jsonl"
    done = [json.loads(line) for line in samples.read_text().splitlines()]
    partials = json.loads((release / "evaluation" / "unfinished.json").read_text())["partials"]
    assert done and any(tokens for group in partials.values() for tokens, *_ in group)

    assert main(["eval", "model", "--data=problems.jsonl", "--samples=2", "--max-tokens=120", "--out=evaluation"]) == 0
    tokens = {(row["id"], row["sample"]): row["tokens"] for row in map(json.loads, samples.read_text().splitlines())}
    assert len(tokens) == 24
    assert all(tokens[row["id"], row["sample"]] == row["tokens"] for row in done)
    for problem, group in partials.items():
        for index, (start, *_) in enumerate(group):
            assert tokens[problem, index][: len(start)] == start


def test_a_learners_saved_state_loads(release):
    learner = LearnerConfig(precision="float32").build(ModelConfig("model"))
    learner.load_state("learner-state")
    [logprobs] = learner.forward([Datum([1, 2, 3], {"target_tokens": [2, 3, 4]})])
    assert torch.allclose(logprobs, torch.tensor(json.loads(Path("learner-logprobs.json").read_text())), atol=1e-5)


def run_program(name, folder):
    os.chdir(folder)
    runpy.run_path(str(HERE / name), run_name="__main__")


@pytest.mark.parametrize("name", ["program_0_1_0.py"])
def test_a_program_written_against_a_release_runs(tmp_path, name):
    process = CONTEXT.Process(target=run_program, args=(name, tmp_path))
    process.start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0

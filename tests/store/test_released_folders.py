"""Run folders that a release wrote must keep opening, whole. Never regenerate one: add another beside it."""

import tarfile
from pathlib import Path

import pytest

from olmo_rl.cli.main import main
from tests.jobs import Job, assert_whole, metric, weights_of


@pytest.mark.parametrize("archive", ["0.1.0.tar.gz"])
def test_it_is_audited_reported_exported_replayed_and_resumed(tmp_path, archive):
    with tarfile.open(Path(__file__).with_name("released") / archive) as file:
        file.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    assert_whole(run, 2)
    assert main(["report", str(run)]) == 0
    stored, scores = weights_of(run), metric(run, "scores")

    Job(tmp_path / "replayed", "replay", run).succeed()
    for name, tensor in weights_of(tmp_path / "replayed").items():
        # Another kind of CPU rounds differently, and Adam's first steps magnify that where a gradient is near 0.
        assert (tensor - stored[name]).abs().mean() < 1e-5

    flags = ["--steps=4", "--trainer.hard_stop=null"]
    Job(run, "train", run / "config.json", *flags).succeed()
    assert_whole(run, 4)
    assert metric(run, "scores")[:2] == scores

"""A save folder on a real S3 server."""

import os
import signal
from pathlib import Path

import pytest
from olmo_core import io

from olmo_rl.store.folder import RunFolder
from tests.jobs import assert_whole, same_weights, train_tiny
from tests.s3_server import keys

FLAGS = ["--steps=6", "--max-staleness=0", "--save-every=2", "--data_loader.prompts_per_step=2"]
FLAGS += ["--trainer.callbacks.checkpointer.max_checkpoints=2", "--trainer.callbacks.export.every=2"]


def kill_while_step_4_is_uploaded():
    original = io.upload

    def upload(source, target, **options):
        original(source, target, **options)
        if "/step4/model_and_optim/" in target:
            os.killpg(0, signal.SIGKILL)

    io.upload = upload


def train_on_a_new_machine(folder, *flags, url="s3://runs/a/run", **options):
    return train_tiny(folder, *flags, f"--trainer.save_folder={url}", f"--trainer.work_dir={folder}", **options)


@pytest.mark.full
def test_a_run_killed_in_mid_upload_resumes_on_another_machine(tmp_path, bucket):
    slow = "--trainer.callbacks.checkpointer.max_checkpoints=null"  # So that step 2 is still there to be uploaded.
    job = train_on_a_new_machine(tmp_path / "first", *FLAGS, slow, prepare=kill_while_step_4_is_uploaded)
    assert job.wait() == [-9], job.output()
    assert any(key.startswith("step4/") for key in keys(bucket)) and "step4/.metadata.json" not in keys(bucket)
    bucket.put_object(Bucket="runs", Key="a/run/notes.tmp", Body=b"mine")

    train_on_a_new_machine(tmp_path / "second", *FLAGS, "--trainer.callbacks.checkpointer.save_async=true").succeed()
    assert {key.partition("/")[0] for key in keys(bucket) if key.startswith("step")} == {"step4", "step6"}
    assert "notes.tmp" in keys(bucket) and any(key.startswith("earlier-1/step4/") for key in keys(bucket))
    copy = tmp_path / "copy"
    for key in keys(bucket):
        Path(copy, key).parent.mkdir(parents=True, exist_ok=True)
        bucket.download_file("runs", f"a/run/{key}", str(copy / key))
    assert_whole(copy, 6)
    assert all((RunFolder(copy).exported(step) / "model.safetensors").exists() for step in (2, 4, 6))
    train_tiny(tmp_path / "plain", *FLAGS).succeed()
    assert same_weights(copy, tmp_path / "plain")

    job = train_on_a_new_machine(tmp_path / "third", *FLAGS)
    assert "already holds step 6" in job.succeed().output()

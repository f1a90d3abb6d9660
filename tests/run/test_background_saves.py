"""Checkpoints that are written while training goes on keep every guarantee."""

import functools
import os
import signal
import time

import pytest

from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.integrity import find_damage
from olmo_rl.store.rollouts import SavedLedger, read_groups
from olmo_rl.train.lifecycle import saving
from tests.jobs import assert_whole, metric, same_weights, train_tiny, wait_until

FLAGS = ["--steps=6", "--max-staleness=0", "--save-every=2", "--data_loader.prompts_per_step=2"]
FLAGS += ["--train_module.loss.kl_weight=0.01", "--train_module.reference.update_every=1"]
BACKGROUND = "--trainer.callbacks.checkpointer.save_async=true"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "run"
    train_tiny(folder, *FLAGS, ranks=2).succeed()
    return folder


def write_only_after_the_next_step(fault):
    """Runs in the job. The weights have changed before a save's first byte is written, and step 4's meets a fault."""
    original = saving.save_state_dict

    def save(folder, *args, **kwargs):
        run, step = RunFolder(folder.parents[1]), int(folder.parent.name.removeprefix("step").removesuffix("-tmp"))
        if step < 6:
            wait_until(run.rollouts(step + 1).exists)
        if step == 4 and fault == "full disk" and os.environ["RANK"] == "1":
            raise saving.write_error(folder, OSError(28, "No space left on device"))
        original(folder, *args, **kwargs)
        if step == 4 and fault == "kill":
            os.killpg(0, signal.SIGKILL)
            time.sleep(60)

    saving.save_state_dict = save


@pytest.mark.parametrize("fault, status", [("kill", -9), pytest.param("full disk", 1, marks=pytest.mark.full)])
def test_a_save_holds_its_own_step_and_one_that_fails_is_never_whole(tmp_path, plain, fault, status):
    folder = RunFolder(tmp_path / "run")
    prepare = functools.partial(write_only_after_the_next_step, fault)
    job = train_tiny(folder.path, *FLAGS, BACKGROUND, ranks=2, prepare=prepare)
    assert status in job.wait(), job.output()
    assert folder.checkpoint_steps() == [2] and find_damage(folder.checkpoint(2)) is None
    assert same_weights(folder.checkpoint(2), plain / "step2")
    assert read_groups(folder.checkpoint(2) / LEDGER_FILE, SavedLedger).state["version"] == 2

    train_tiny(folder.path, *FLAGS, BACKGROUND, ranks=2).succeed()
    assert folder.checkpoint_steps() == [2, 4, 6] and same_weights(folder.path, plain)
    assert_whole(folder.path, 6)
    assert metric(folder.path, "scores") == metric(plain, "scores")

"""Offline only. W&B's address and every proxy are a socket of the test's own, which nothing may call."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest

from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.store.run_record import RunRecord, write_run_record
from olmo_rl.train.wandb_callback import WandBRunCallback
from tests.jobs import train_tiny

ENABLED = "--trainer.callbacks.wandb.enabled=true"


def test_an_offline_run_has_config_metrics_and_samples_and_resumes_as_itself(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    folder = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"http://127.0.0.1:{trap.getsockname()[1]}"
        environment = {"WANDB_MODE": "offline"}
        environment |= dict.fromkeys(["WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "https_proxy"], address)
        environment |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
        flags = [ENABLED, "--trainer.callbacks.wandb.cancel_check_interval=1", "--data_loader.seed=271828"]
        for steps in (2, 3):
            train_tiny(folder, f"--steps={steps}", *flags, environment=environment).succeed()
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()

    first, second = sorted(folder.rglob("run-*.wandb"))
    assert first.name == second.name and first != second
    for expected in (b"271828", b"prompts_per_step", b"policy/entropy_avg", b"sample_completions", b"training_step"):
        assert expected in first.read_bytes()
    (table,) = second.parent.rglob("sample_completions*.table.json")
    table = json.loads(table.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    groups = read_groups(RunFolder(folder).rollouts(3), StepRollouts).trained[:2]
    assert [(r["completion"], r["reward"]) for r in rows] == [(e.text, e.reward) for g in groups for e in g.episodes]


@pytest.mark.parametrize(("missing", "message"), [("key", "WANDB_API_KEY"), ("extra", "'.[wandb]'")])
def test_what_is_missing_is_named_before_the_model_loads(tmp_path, monkeypatch, capsys, missing, message):
    if missing == "key":
        pytest.importorskip("wandb")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        monkeypatch.delenv("WANDB_MODE")
    else:
        monkeypatch.setitem(sys.modules, "wandb", None)
    # Were the check late or absent, this model's error would come instead.
    assert main(["train", "tiny", ENABLED, f"--model={tmp_path}/absent", f"--save-folder={tmp_path}/run"]) == 2
    assert message in capsys.readouterr().err


def test_a_run_that_saves_and_fails_is_failed_there_too(tmp_path, monkeypatch):
    wandb, exit_codes = pytest.importorskip("wandb"), []
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(wandb, "finish", lambda exit_code=None, **_: exit_codes.append(exit_code))
    (tmp_path / "mine.py").write_text("def never(completion, ground_truth):\n    return 0.0\n")
    flags = [f"--data_loader.rewards.verifiers.digits={tmp_path}/mine.py:never", "--data_loader.max_useless_groups=1"]
    assert (
        main(["train", "tiny", ENABLED, "--data_loader.active_sampling", *flags, f"--save-folder={tmp_path}/run"]) == 1
    )
    assert exit_codes[0] == 1


def test_a_branch_does_not_log_to_its_parents_run(tmp_path):
    callback = WandBRunCallback()
    callback.trainer = SimpleNamespace(save_folder=tmp_path)
    callback.post_attach()
    callback.load_state_dict({"id": "parent"})
    state = callback.state_dict()
    assert state["id"] == "parent"
    write_run_record(RunFolder(tmp_path), RunRecord(branched_from="other/step5"))
    callback.load_state_dict(state)
    assert callback.state_dict()["id"] is None

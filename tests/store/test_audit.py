"""Faults injected into real runs, which the audit must name."""

import dataclasses
import re
import shutil

import pytest

from olmo_rl.cli.main import main
from olmo_rl.learner import sharded
from olmo_rl.nn.packing import Packing
from olmo_rl.store.audit import audit
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups, write_groups
from olmo_rl.store.witness import ZERO_ADVANTAGE, read_witness_record, write_witness_record
from olmo_rl.train.policy_module import PolicyTrainModule
from tests.jobs import same_weights, train_tiny

FLAGS = ["--steps=3", "--max-staleness=0", "--train_module.pack_tokens=64"]


def in_step_two(owner, name, replace):
    """Runs in the job: wraps `owner.name` during the second step only."""
    train_batch, original = PolicyTrainModule.train_batch, getattr(owner, name)

    def wrapper(self, batch):
        setattr(owner, name, replace(original) if self.trainer.global_step == 2 else original)
        train_batch(self, batch)

    PolicyTrainModule.train_batch = wrapper


def drop_a_micro_batch():
    in_step_two(Packing, "plan", lambda plan: lambda *args: [passes[1:] for passes in plan(*args)])


def double_a_sample_on_two_ranks():
    def doubled(plan):
        def wrapper(*args):
            first, second = plan(*args)
            return [first + [[]], second + [first[0][:1]]]

        return wrapper

    in_step_two(Packing, "plan", doubled)


def shift_the_mask():
    def shifted(pack_class):
        def make(*args, **kwargs):
            pack = pack_class(*args, **kwargs)
            pack.target_rows = pack.target_rows - 1
            return pack

        return make

    in_step_two(sharded, "Pack", shifted)


@pytest.mark.parametrize(
    "fault, ranks, finding",
    [
        (drop_a_micro_batch, 1, "had 0 backward passes"),
        (double_a_sample_on_two_ranks, 2, r"had 2 backward passes \(ranks \[0, 1\]\)"),
        (shift_the_mask, 1, "was trained on other positions"),
    ],
)
def test_the_audit_names_the_step_and_the_sample(tmp_path, capsys, fault, ranks, finding):
    train_tiny(tmp_path / "run", *FLAGS, ranks=ranks, prepare=fault).succeed()
    assert main(["audit", str(tmp_path / "run")]) == 1
    *problems, summary = capsys.readouterr().out.splitlines()
    assert problems and summary.startswith("FAILED")
    assert all(re.match(rf"step 2: sample \d+\.\d {finding}", problem) for problem in problems)


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean") / "run"
    train_tiny(folder, *FLAGS).succeed()
    return folder


def test_the_witness_changes_no_weight_and_proves_nothing_when_off(tmp_path, clean_run):
    train_tiny(tmp_path / "run", *FLAGS, "--train_module.witness=false").succeed()
    assert same_weights(clean_run, tmp_path / "run")
    assert audit(RunFolder(clean_run)).problems == []
    assert "witness was off" in audit(RunFolder(tmp_path / "run")).problems[0]


def lose_a_group(folder):
    rollouts = read_groups(folder.rollouts(2), StepRollouts)
    write_groups(folder.rollouts(2), dataclasses.replace(rollouts, trained=rollouts.trained[1:]))


def train_a_group_again(folder):
    first, second = (read_groups(folder.rollouts(step), StepRollouts) for step in (1, 2))
    write_groups(folder.rollouts(2), dataclasses.replace(second, trained=second.trained + first.trained[:1]))


def excuse_a_missing_sample(folder):
    record = read_witness_record(folder.witness(2))
    record.skipped[record.visits.pop().sample] = ZERO_ADVANTAGE
    write_witness_record(folder.witness(2), record)


def lose_a_pending_group(folder):
    path = folder.checkpoint(3) / LEDGER_FILE
    saved = read_groups(path, SavedLedger)
    saved.state["admitted"] += 1
    write_groups(path, saved)


def remove(*patterns):
    def tamper(folder):
        for pattern in patterns:
            for path in folder.path.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    return tamper


def keep_only_the_witness(folder):
    remove("rollouts", "step*")(folder)
    folder.metrics.write_text("")


def keep_only_the_ending(folder):
    keep_only_the_witness(folder)
    remove("witness")(folder)


def spoil_the_last_row(folder):
    rows = folder.metrics.read_text().splitlines()
    folder.metrics.write_text("\n".join([*rows[:-1], "[3]"]))


def zero_a_block_of_the_weights(folder):
    file = max(folder.checkpoint(3).glob("model_and_optim/*.distcp"), key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    file.write_bytes(content[:2000] + bytes(512) + content[2512:])


@pytest.mark.parametrize(
    "tamper, finding",
    [
        (lose_a_group, "step 2: .* not accounted for"),
        (train_a_group_again, r"step 2: group \d+ is recorded twice"),
        (excuse_a_missing_sample, "step 2: .* not its group's mean"),
        (lose_a_pending_group, "checkpoint of step 3: .* not accounted for"),
        (lambda folder: folder.rollouts(3).unlink(), "step 3: .* missing or damaged"),
        (lambda folder: folder.witness(1).write_text("{"), "step 1: .* missing or damaged"),
        (lambda folder: folder.witness(1).write_text('{"format": 2}'), "step 1: .* missing or damaged"),
        (remove("rollouts", "witness", "step*"), "step 1: .* missing or damaged"),
        (remove("*/step000003.*", "step*"), "step 3: .* missing or damaged"),
        (keep_only_the_witness, "step 1: .* missing or damaged"),
        (lambda folder: folder.metrics.write_text(""), "step 1: .* has no row"),
        (keep_only_the_ending, "step 1: .* missing or damaged"),
        (spoil_the_last_row, "step 3: .* has no row"),
        (remove(f"step3/{LEDGER_FILE}"), "checkpoint of step 3: .* missing or damaged"),
        (zero_a_block_of_the_weights, "checkpoint of step 3: it is damaged"),
    ],
)
def test_records_that_disagree_fail(tmp_path, clean_run, tamper, finding):
    folder = RunFolder(shutil.copytree(clean_run, tmp_path / "run"))
    tamper(folder)
    assert any(re.match(finding, problem) for problem in audit(folder).problems)


def test_no_command_prints_an_escape_code_of_a_folders_name(tmp_path, clean_run, capsys):
    run = shutil.copytree(clean_run, tmp_path / "r\x1b[2Jun")
    RunFolder(run).witness(1).unlink()
    for command in (["audit", run], ["report", run], ["export", run, run / "out"]):
        main(list(map(str, command)))
        printed = "".join(capsys.readouterr())
        assert "r\\x1b[2Jun" in printed and "\x1b" not in printed

"""A damaged checkpoint is named before anything loads, and running a command again deletes nothing."""

import shlex
import shutil

import pytest

from olmo_rl import Datum, LearnerConfig, ModelConfig
from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.integrity import CHECKSUMS_FILE, find_damage
from tests.jobs import assert_whole, metric, same_weights, train_tiny

FLAGS = ["--steps=4", "--save-every=2", "--max-staleness=0", "--data_loader.prompts_per_step=2"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    train_tiny(folder, *FLAGS).succeed()
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def zero_a_block(file):
    content = file.read_bytes()
    middle = len(content) // 2
    file.write_bytes(content[:middle] + bytes(min(2000, middle)) + content[middle + min(2000, middle) :])


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def remove(file):
    file.unlink()


@pytest.mark.parametrize("has_checksums", [True, False], ids=["with checksums", "as 0.1.0 saved it"])
@pytest.mark.parametrize("harm", [zero_a_block, cut, remove])
@pytest.mark.parametrize("name", ["model_and_optim/__0_0.distcp", "model_and_optim/.metadata", "train/rank0.pt"])
def test_damage_is_found_and_its_file_is_named(run, name, harm, has_checksums):
    if not has_checksums:
        (run / "step4" / CHECKSUMS_FILE).unlink()
    assert find_damage(run / "step4") is None
    harm(run / "step4" / name)
    assert name in find_damage(run / "step4")


def test_the_last_whole_checkpoint_is_offered_and_the_run_goes_on_from_it(run, finished, capsys):
    zero_a_block(run / "step4" / "model_and_optim" / "__0_0.distcp")
    assert main(["train", "tiny", *FLAGS, f"--save-folder={run}"]) == 2
    message = capsys.readouterr().err
    assert f"{run / 'step4'} is damaged" in message and f"the last whole one, {run / 'step2'}" in message

    mv, source, target = shlex.split(message.rpartition("after: ")[2])
    assert mv == "mv"
    shutil.move(source, target)
    model = (run / "hf/step000004/model.safetensors").read_bytes()
    output = train_tiny(run, *FLAGS).succeed().output()
    assert same_weights(run, finished)
    assert_whole(run, 4)

    assert "warning:" in output and "earlier-1, among them the model hf/step000004" in output
    aside = run / "earlier-1"
    assert (aside / "hf/step000004/model.safetensors").read_bytes() == model
    assert RunFolder(aside).rollout_steps() == [3, 4] and metric(aside, "step") == [1, 2, 3, 4]


def test_checkpoints_copied_without_their_hidden_files_are_kept(run, caplog):
    for hidden in run.glob("step*/.metadata.json"):
        hidden.unlink()
    (run / "step5-tmp" / "train").mkdir(parents=True)
    files = {path.relative_to(run): path.read_bytes() for path in run.glob("step*/**/*") if path.is_file()}
    RunFolder(run).roll_back(0)
    assert files and all((run / "earlier-1" / name).read_bytes() == content for name, content in files.items())
    assert "step4 (a checkpoint with no .metadata.json)" in caplog.text
    assert not list(run.glob("step*")) and not (run / "earlier-1" / "step5-tmp").exists()


@pytest.mark.parametrize("load_optim_state", [False, True])
def test_a_run_starts_from_a_learners_saved_state(tmp_path, load_optim_state):
    learner = LearnerConfig().build(ModelConfig("tiny"))
    for _ in range(3):
        learner.forward_backward([Datum([1, 2], {"target_tokens": [2, 3], "weights": [1, 1]})], "cross_entropy")
        learner.optim_step(lr=1e-3)
    learner.save_state(tmp_path / "state")
    flags = [f"--trainer.load_path={tmp_path / 'state'}", f"--trainer.load_optim_state={load_optim_state}"]
    train_tiny(tmp_path / "run", *flags, "--steps=1", "--train_module.optim.lr=0").succeed()

    trained = LearnerConfig().build(ModelConfig("tiny"))
    trained.load_state(tmp_path / "run" / "step1")
    state = trained.state_dict()
    assert all(value.equal(state["model"][name]) for name, value in learner.state_dict()["model"].items())
    assert {int(each["step"]) for each in state["optim"]["state"].values()} == {4 if load_optim_state else 1}

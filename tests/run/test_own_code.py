"""The manual's worked examples, run as they are written, and the guarantees with all of them on."""

import re
import runpy
import shlex
import shutil
from statistics import fmean

import pytest
from olmo_core.train import Duration

from olmo_rl import load_recipe, start_run
from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.path_fields import map_paths
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.store.witness import read_witness_record
from tests.conftest import ROOT
from tests.jobs import Job, assert_whole, metric, same_weights, train_tiny

PAGE = (ROOT / "docs/examples.md").read_text()
FILES = dict(re.findall(r"^```\w+ (\S+)\n(.*?)^```", PAGE, re.S | re.M))
COMMANDS = [shlex.split(line) for line in re.findall(r"^olmo-rl (.*)", PAGE.replace("\\\n", " "), re.M)]


@pytest.fixture(autouse=True)
def beside_the_files(tmp_path, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)


def run_example(tmp_path, name):
    (argv,) = [command for command in COMMANDS if f"runs/{name}" in command]
    folder = tmp_path / "runs" / name
    Job(folder, *argv).succeed()
    assert_whole(folder, int(argv[argv.index("--steps") + 1]))
    return folder


def trained_groups(folder, step):
    return read_groups(RunFolder(folder).rollouts(step), StepRollouts).trained


def test_each_example_is_short_and_has_a_test_here():
    assert all(len(content.splitlines()) < 30 for content in FILES.values())
    assert len(COMMANDS) == 7


def test_countdown(tmp_path):
    countdown = runpy.run_path("countdown.py")["countdown"]
    replies = ["So:\n3 * 4 * 2 = 24", "3 + 4 + 2", "24", "3 ** 4 ** 2", "3 / (4 - 2", "\0", ""]
    assert [countdown(reply, [3, 4, 2], 24).value for reply in replies] == [1, 0.1, 0, 0.1, 0.1, 0, 0]
    folder = run_example(tmp_path, "countdown")
    assert metric(folder, "reward/countdown/solved") == [0, 0]
    assert {group.prompt.row_id for step in (1, 2) for group in trained_groups(folder, step)} == {"a", "b"}


def test_a_positive_only_advantage_has_a_clean_audit(tmp_path):
    folder = run_example(tmp_path, "positive")
    assert "zero advantage" in read_witness_record(RunFolder(folder).witness(1)).skipped.values()


@pytest.mark.full
@pytest.mark.parametrize("name", ["loss", "baseline", "curriculum"])
def test_the_examples_that_the_next_test_runs_together(tmp_path, name):
    run_example(tmp_path, name)


def test_a_loss_an_advantage_a_curriculum_and_a_teacher_resume_audit_and_replay(tmp_path):
    flags = ["--steps=4", "--save-every=2", "--max-staleness=0", "--train_module.mini_batches=2"]
    flags.append("--train_module.teacher.name=tiny-llama")
    for name in ("loss", "baseline", "curriculum"):
        (argv,) = [command for command in COMMANDS if f"runs/{name}" in command]
        flags += argv[argv.index(f"runs/{name}") + 1 :]
    flags.append("--data_loader.prompt_sampler_settings.size=24")  # The save falls within a round.
    whole, resumed, replayed = (tmp_path / name for name in ("whole", "resumed", "replayed"))
    train_tiny(whole, *flags).succeed()
    assert_whole(whole, 4)
    assert len({group.prompt.id for group in trained_groups(whole, 1)}) < 32
    assert min(metric(whole, "loss/own/drift")) > 0

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step4"))
    assert "has changed" not in train_tiny(resumed, *flags).succeed().output()
    assert_whole(resumed, 4)
    assert same_weights(whole, resumed)

    (tmp_path / "my_loss.py").write_text(FILES["my_loss.py"] + "# Edited since.\n")
    assert "The file of reinforce has changed" in Job(replayed, "replay", whole).succeed().output()
    assert same_weights(whole, replayed)
    assert main(["audit", str(replayed)]) == 0


def test_a_fresh_student_learns_its_teachers_task_with_no_verifier(tmp_path):
    def digit_share(step):
        text = "".join(episode.text for group in trained_groups(student, step) for episode in group.episodes)
        return fmean(character in "0123456789" for character in text)

    run_example(tmp_path, "teacher")
    student = run_example(tmp_path, "student")
    divergence = metric(student, "objective/teacher_kl")
    assert set(metric(student, "scores")) == {0}
    assert divergence[-1] < divergence[0] / 2
    assert digit_share(1) < 0.15 and digit_share(20) > 0.5


@pytest.mark.full
def test_gdpo_trains_on_groups_whose_parts_differ_and_add_up_alike(tmp_path):
    (tmp_path / "parts.py").write_text(
        "from olmo_rl import Score\n"
        "def split(completion, ground_truth):\n"
        "    return Score(1.0, parts={'digits': sum(map(str.isdigit, completion))})\n"
    )
    flags = ["--train_module.advantages=gdpo", "--train_module.advantage_settings.weights={digits/digits: 1}"]
    train_tiny(
        tmp_path / "run", "--steps=10", "--data_loader.rewards.verifiers.digits=parts.py:split", *flags
    ).succeed()
    assert_whole(tmp_path / "run", 10)
    digits = metric(tmp_path / "run", "reward/digits/digits")
    assert set(metric(tmp_path / "run", "scores")) == {1} and digits[-1] > 2 * digits[0]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--train_module.advantages=my_advantage.py:positive_onyl"], "Did you mean 'positive_only'"),
        (["--train_module.loss.name=my_loss.py:reinforce", "--train_module.loss.settings.bonos=1"], "mean 'bonus'"),
        (["--data_loader.prompt_sampler=my_advantage.py:positive_only"], "cannot be called with (history, rng)"),
        (["--data_loader.samples_per_prompt=1", "--no-active-sampling"], "train_module.advantages=batch"),
        (["--train_module.advantages=none", "--train_module.teacher.name=tiny"], "Add --no-active-sampling"),
        (["--train_module.advantages=maxrl", "--data_loader.rewards.overlong_tokens=2"], "rewards of 0 or more"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(tmp_path, capfd, flags, message):
    assert main(["train", "tiny", "--save-folder", str(tmp_path / "run"), *flags]) == 2
    assert message in capfd.readouterr().err
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_launch_is_told_of_each_file():
    config = load_recipe("tiny")
    config.train_module.loss.name, config.train_module.advantages = "a.py:loss", "b.py:advantage"
    config.train_module.teacher.name, config.data_loader.prompt_sampler = "teacher", "c.py:sampler"
    named = []
    map_paths(config, lambda kind, text: named.append(text) or text)
    assert {"a.py:loss", "b.py:advantage", "c.py:sampler", "teacher"} <= set(named)


@pytest.mark.full
def test_a_script_passes_the_objects_themselves_and_resumes(tmp_path):
    config = load_recipe("tiny")
    config.trainer.save_folder = str(tmp_path / "run")
    config.train_module.advantages = lambda rewards: [1.0] * len(rewards)
    config.train_module.loss.name = lambda logprobs, entropy, inputs: (-logprobs, {"mean": inputs["advantages"]})
    config.data_loader.prompt_sampler = lambda history, rng: [5]
    for steps in (1, 2):
        config.trainer.max_duration = Duration.steps(steps)
        start_run(config)
    assert_whole(tmp_path / "run", 2)
    assert metric(tmp_path / "run", "loss/own/mean") == [1, 1]
    assert len({group.prompt.id for group in trained_groups(tmp_path / "run", 2)}) == 1

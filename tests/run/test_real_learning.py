"""Recipes on SmolLM2-135M-Instruct learn what they are meant to. Each takes minutes."""

import json

import pytest

from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder
from tests.jobs import Job, assert_whole

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


def train(folder, *flags):
    """Returns the held-out accuracy before and after."""
    Job(folder, "train", *flags, "--threads=2").succeed(900)
    run = RunFolder(folder)
    last = run.rollout_steps()[-1]
    assert_whole(folder, last)
    summaries = [run.evaluation(step, "held_out") / "summary.json" for step in (0, last)]
    return [json.loads(file.read_text())["avg_at_k"] for file in summaries]


def test_the_calculator_recipe_learns_to_use_its_tool(tmp_path, capsys):
    before, after = train(tmp_path / "run", "calculator")
    model = RunFolder(tmp_path / "run").exported(7)
    flags = ["--data=olmo_rl.recipes.tool_tasks:products_held_out", "--verifier=gsm8k", "--max-tokens=32"]
    capsys.readouterr()
    assert main(["eval", str(model), *flags, "--samples=1", f"--out={tmp_path / 'no-tool'}"]) == 0
    without_the_tool = json.loads(capsys.readouterr().out)["avg_at_k"]
    print(before, after, without_the_tool)
    assert 0.3 < before < 0.7 and after >= 0.9 and without_the_tool < 0.05


def test_a_student_with_no_verifier_learns_from_the_quickstarts_model(tmp_path):
    _, teachers = train(tmp_path / "teacher", "quickstart")
    flags = [f"--train_module.teacher.name={RunFolder(tmp_path / 'teacher').exported(30)}", "--steps=12"]
    flags += ["--train_module.advantages=none", "--no-active-sampling", "--dataset.verifier=passthrough"]
    before, after = train(tmp_path / "student", "quickstart", *flags)
    print(teachers, before, after)
    assert teachers > 0.65 and before < 0.25 and after > 0.5

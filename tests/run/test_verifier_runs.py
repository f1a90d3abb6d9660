"""Verifiers in whole runs and evaluations."""

import json
import zlib

import pytest
from olmo_core.train import Duration

from olmo_rl import EvalConfig, PromptDatasetConfig, RewardConfig, load_recipe, start_run
from olmo_rl.cli.main import main
from olmo_rl.report.evaluations import read_evaluations
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.types import NO_VERDICT
from tests.jobs import Job, assert_whole, same_weights, train_tiny
from tests.rewards.servers import chat_reply, serving


def trained_episodes(folder):
    run = RunFolder(folder)
    steps = [read_groups(run.rollouts(step), StepRollouts) for step in run.rollout_steps()]
    return [episode for step in steps for group in step.trained for episode in group.episodes]


@pytest.mark.full
def test_a_judges_outage_saves_and_stops_and_the_run_goes_on_afterwards(tmp_path):
    folder, is_mended = tmp_path / "run", False

    def respond(path, body, headers):
        request = body["messages"][0]["content"]
        mark = zlib.crc32(request.encode()) % 6
        is_down = RunFolder(folder).rollout_steps() and not is_mended
        return (503, {}) if is_down or (mark == 0 and request != "Say yes.") else chat_reply(str(mark))

    with serving(respond) as url:
        judge = {"model": "m", "url": url, "attempts": 1, "outage_seconds": 1}
        flags = ["--steps=4", "--dataset.verifier=general-quality", f"--data_loader.rewards.judge={json.dumps(judge)}"]
        flags.append("--data_loader.max_useless_groups=9999")
        job = train_tiny(folder, *flags)
        assert job.wait() == [1] and "The judge m has given no verdict" in job.output(), job.output()
        assert "Traceback" not in job.output() and RunFolder(folder).checkpoint_steps()[-1] >= 1
        is_mended = True
        train_tiny(folder, *flags).succeed()
    assert_whole(folder, 4)
    assert any(episode.masked == NO_VERDICT for episode in trained_episodes(folder))
    Job(tmp_path / "again", "replay", folder).succeed()
    assert same_weights(folder, tmp_path / "again")


def test_a_scripts_closure_trains_and_resumes(tmp_path, capsys):
    def train(steps):
        offset = -2

        async def shape(completion, ground_truth, level):
            return {"offset": offset, "letters": len(set(completion)) / (10 * level)}

        config = load_recipe("tiny")
        config.dataset = PromptDatasetConfig([{"prompt": f"Say {n}.", "level": 2} for n in range(9)], verifier="shape")
        config.data_loader.rewards = RewardConfig(verifiers={"shape": shape})
        config.eval = EvalConfig({"same": config.dataset.sources[0]}, every=2, verifier="shape")
        config.trainer.save_folder = str(tmp_path / "run")
        config.trainer.max_duration = Duration.steps(steps)
        start_run(config)

    train(2)
    train(3)
    assert str(read_evaluations(RunFolder(tmp_path / "run"))["same"][-1]).startswith("mean reward -1.")
    assert_whole(tmp_path / "run", 3)
    for episode in trained_episodes(tmp_path / "run"):
        assert episode.reward == episode.parts["shape"] == pytest.approx(episode.parts["shape/letters"] - 2)

    assert main(["eval", str(tmp_path / "run"), "--out", str(tmp_path / "eval")]) == 2
    assert "'shape' was an object of a script" in capsys.readouterr().err


def evaluate_and_score_again(model, file, out, capsys, *flags):
    assert main(["eval", model, "--data", str(file), "--out", str(out), *flags]) == 0
    summary = json.loads((out / "summary.json").read_text())
    low, high = summary["avg_at_k_interval"]
    assert low <= summary["avg_at_k"] <= high and low < high and not summary["verifier_fault_rate"]
    capsys.readouterr()
    assert main(["score", str(out / "samples.jsonl")]) == 0
    assert [{"fault": None} | json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()
    ]
    return summary


def test_eval_scores_the_layouts_of_humaneval_mbpp_and_ifeval(tmp_path, capsys):
    rows = [
        {"prompt": "def f():\n    return 1\n", "test": "def check(f): assert f() == 2", "entry_point": "f"},
        {"text": "Write f.", "test_list": ["assert f() == 2"]},
        {"prompt": "Be brief.", "instruction_id_list": ["detectable_format:title"], "kwargs": [{}]},
        {
            "prompt": "Do not say zebra.",
            "instruction_id_list": ["keywords:forbidden_words"],
            "kwargs": [{"forbidden_words": ["zebra"]}],
        },
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = evaluate_and_score_again("tiny", tmp_path / "rows.jsonl", tmp_path / "out", capsys, "--max-tokens=6")
    assert summary["avg_at_k"] == 0.25


@pytest.mark.full
@pytest.mark.parametrize("name", ["humaneval", "mbpp_test", "ifeval_mistral_7b"])
def test_eval_reads_the_published_benchmarks(shared, tmp_path, capsys, name):
    file = shared / f"data/verifiers/{name}.jsonl"
    summary = evaluate_and_score_again("tiny", file, tmp_path / "out", capsys, "--count=10", "--max-tokens=4")
    assert summary["problems"] == 10

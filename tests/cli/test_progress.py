"""What real runs of the tiny recipe show and record."""

import functools
import itertools
import json
import os
import pty
import re
import threading
from statistics import fmean

import pytest

from olmo_rl.cli.live_view import sparkline
from olmo_rl.cli.main import main
from olmo_rl.cli.progress import clock, estimate_seconds_left, figures
from olmo_rl.store.metrics import read_metrics
from tests.conftest import ROOT
from tests.jobs import EVAL, STAGGERED, Job, metric, mishap, train_tiny

HOSTILE = "[bold]\x1b[2J[/nothing] :smile:"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder and the output of a run that evaluates, saves, and has a reference policy."""
    folder = tmp_path_factory.mktemp("progress") / "run"
    flags = ["--steps=4", "--save-every=2", "--train_module.loss.kl_weight=0.01", STAGGERED, *EVAL]
    return folder, train_tiny(folder, *flags).succeed().output()


def test_a_log_has_one_plain_line_a_step(run):
    folder, output = run
    during = output.partition("\n\n")[0].splitlines()
    assert "warning" in during[3] and "training data" in during[3], "this run evaluates on its own prompts"
    assert [line.split()[0] for line in during] == [
        *("Loading", "Reading", "Reading", "warning:", "Training", "Evaluation"),
        *("step", "step", "Evaluation") * 2,
    ]
    for step, score in enumerate(metric(folder, "scores"), 1):
        assert re.search(rf"^step {step}/4  reward {score:.3f} .* tokens/s$", output, re.MULTILINE)
    assert "will train from scratch" in (folder / "train.log").read_text()


def test_a_log_tells_how_far_a_long_step_has_come(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("olmo_rl.cli.live_view._LONG_STEP_SECONDS", 0.2)
    (tmp_path / "slow.py").write_text("import time\ndef score(text, truth): return time.sleep(0.1) or len(set(text))")
    verifier = f"--data_loader.rewards.verifiers.digits={tmp_path}/slow.py:score"
    assert main(["train", "tiny", f"--save-folder={tmp_path}/run", "--steps=1", verifier]) == 0
    assert re.search(r"^Still on step 1\. The next batch has [0-3] of 4 groups", capsys.readouterr().err, re.MULTILINE)


def test_a_log_tells_of_a_full_batch_that_waits_for_an_older_group(tmp_path, monkeypatch):
    def say(text):
        if text.endswith("but waits for an older group."):
            (tmp_path / "told").touch()

    monkeypatch.setattr("olmo_rl.cli.live_view.say", say)
    monkeypatch.setattr("olmo_rl.cli.live_view._LONG_STEP_SECONDS", 0.2)
    (tmp_path / "slow.py").write_text(
        "import contextlib, pathlib, time\n"
        "def score(text, truth):\n"
        "    with contextlib.suppress(FileExistsError):\n"
        f"        pathlib.Path('{tmp_path}/first').mkdir()\n"
        f"        while not pathlib.Path('{tmp_path}/told').exists(): time.sleep(0.05)\n"
        "    return len(set(text))\n"
    )
    flags = [f"--data_loader.rewards.verifiers.digits={tmp_path}/slow.py:score", "--data_loader.rewards.timeout=60"]
    flags += ["--steps=3", "--max-staleness=1", "--no-active-sampling", "--data_loader.rewards.workers=2"]
    assert main(["train", "tiny", f"--save-folder={tmp_path}/run", *flags]) == 0
    assert (tmp_path / "told").exists()


def test_a_run_on_plain_sums_says_why_it_waits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("olmo_rl.cli.live_view._LONG_STEP_SECONDS", 0.02)
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(20)))
    flags = ["--model=tiny", f"--data={tmp_path}/sums.csv", f"--save-folder={tmp_path}/run", "--max-tokens=4"]
    assert main(["train", "basic", *flags]) == 1
    output = capsys.readouterr().err
    assert output.count("ask for neither") == 1
    assert re.search(r"The next batch has 0 of 8 groups, \d+ filtered \(0% correct\)", output)


@pytest.mark.parametrize(
    "step_seconds, left",
    [([60, 60], None), ([60] * 4 + [15] * 4, None), ([60] * 4 + [15] * 20, 150), ([19, 1] * 4 + [19], 100)],
    ids=["too early", "speeding up", "settled", "every other step is long"],
)
def test_the_time_left_is_shown_once_the_pace_is_steady(step_seconds, left):
    assert estimate_seconds_left(list(itertools.accumulate([0, *step_seconds])), steps_left=10) == left


def test_the_closing_summary(run):
    folder, output = run
    summary = output.partition("\n\n")[2]
    assert summary.startswith("Finished step 4 of 4")
    for step in (0, 4):
        result = json.loads((folder / f"eval/step{step:06d}/digits/summary.json").read_text())
        assert f"mean reward {result['mean_reward']:.3f} at step {step}\n" in summary
    assert f"{fmean(metric(folder, 'batch/multi_version_share')):.1%} of trained completions spanned" in summary
    assert "Reply (reward " in summary and f"{folder}/hf/step000004\n" in summary


def recorded(folder):
    return {name for row in read_metrics(folder / "metrics.jsonl") for name in row}


def listed():
    """The manual's metric names: those of a policy, and those that only a reward model has."""
    manual = (ROOT / "docs/metrics.md").read_text().replace("DATASET", "digit_requests")
    manual = re.sub("SET|PART|VERIFIER", "digits", manual)
    return [
        {name for cell in re.findall(r"^\| (`.*?) \|", part, re.MULTILINE) for name in cell.split("`")[1::2]}
        for part in manual.split("## Reward models")
    ]


def test_the_manual_lists_the_recorded_metrics_and_no_others(run):
    of_other_runs = ("episode/turns", "tools/", "gpu/", "moe/", "loss/own/", "objective/teacher_kl")
    assert recorded(run[0]) == {name for name in listed()[0] if not name.startswith(of_other_runs)}


def test_a_reward_models_run(tmp_path):
    data, folder = tmp_path / "pairs.jsonl", tmp_path / "run"
    pairs = [{"prompt": f"Say {i}.", "chosen": str(i), "rejected": "No."} for i in range(100)]
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    output = Job(folder, "train", "reward-model", "--model=tiny", f"--data={data}", "--steps=2").succeed().output()
    assert f"step 2/2  train/loss {metric(folder, 'train/loss')[1]:.3f}  train/accuracy" in output
    assert re.search(r"\n  Evaluation +at step 2: .*accuracy \d", output) and f"{folder}/hf/step000002" in output
    of_policy, own = listed()
    assert own <= recorded(folder) <= own | of_policy
    assert main(["report", str(folder)]) == 0 and "No rollouts to audit" in (folder / "report.html").read_text()


def test_the_report_of_a_real_run(run, capsys):
    assert main(["report", str(run[0])]) == 0
    page = (run[0] / "report.html").read_text()
    assert ">Clean<" in page and "mean reward on digits at step 0" in page and capsys.readouterr().err == ""


def test_a_replay_has_no_engines_to_tell_of(run, tmp_path):
    output = Job(tmp_path / "again", "replay", run[0]).succeed().output()
    assert len(re.findall(r"^step \d/4  reward", output, re.MULTILINE)) == 4
    assert "tokens/s" not in output and "Finished step 4 of 4" in output


def test_an_interrupted_run_says_how_to_resume_and_only_rank_0_speaks(tmp_path):
    folder = tmp_path / "run"
    job = train_tiny(folder, "--steps=3", mishap("SIGINT", "pre_optim_step", 2), ranks=2)
    assert job.wait()[0] == 130 and job.output(1) == ""
    assert "Interrupted at step 2 of 3" in job.output() and "it goes on from step 2" in job.output()
    output = train_tiny(folder, "--steps=3").succeed().output()
    assert f"Resuming {folder} from the checkpoint of step 2" in output
    assert re.findall(r"^step \d", output, re.MULTILINE) == ["step 3"]
    assert f"{metric(folder, 'scores')[0]:.3f} at step 1, " in output
    assert "already holds step 3" in train_tiny(folder, "--steps=3").succeed().output()


def _use_terminal(name):
    import olmo_rl.cli.live_view as view

    os.dup2(os.open(name, os.O_RDWR), 2)
    # A tiny run can end between two redraws.
    view.Live = functools.partial(view.Live, refresh_per_second=50)


def test_a_terminal_gets_the_live_view_and_data_stays_text(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"question": f"{HOSTILE} {i}", "answer": "1"}) + "\n" for i in range(32)))
    leader, follower = pty.openpty()
    chunks = []

    def read():
        while b"olmo-rl report" not in b"".join(chunks[-2:]):
            chunks.append(os.read(leader, 1 << 16))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    prepare = functools.partial(_use_terminal, os.ttyname(follower))
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    train_tiny(
        tmp_path / "run", "--steps=6", f"--data={data}", *EVAL, prepare=prepare, environment=environment
    ).succeed()
    reader.join(30)
    os.close(follower)
    os.close(leader)
    raw = b"".join(chunks).decode(errors="replace")
    screen = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", raw)
    for shown in (r"\d of 6, \d+:\d\d elapsed", r"reward +[▁-█]+", r"\d of 4 groups", r"\d tokens/s"):
        assert re.search(shown, screen), shown
    assert "evaluation at step 2: digits mean reward 0." in screen and "step 1/6" not in screen
    assert "\x1b[2J" not in raw and HOSTILE.replace("\x1b", r"\x1b") in screen


def test_a_run_without_rollouts_shows_its_losses():
    row = {"loss/{x}": 0.5, "train/accuracy": 0.75, "eval/accuracy": 1.0, "lr": 0.1, "loss/lost": None}
    assert list(figures(row).values()) == ["loss/{x} 0.500", "train/accuracy 0.750"]


def test_small_pictures():
    assert [clock(seconds) for seconds in (0, 59.6, 3661)] == ["0:00", "1:00", "1:01:01"]
    assert sparkline([0, 0, 1, 3, 4, 4], "abc", width=3) == "abc"
    assert sparkline([5, 5], "abc") == "aa" and sparkline([], "abc") == ""

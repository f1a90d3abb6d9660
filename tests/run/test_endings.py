"""Each way to end is stored in the run folder, and gives the exit status and the report's line."""

import os
import pty
import signal

from olmo_rl.cli.main import main
from olmo_rl.store.ending import Ending, Outcome, read_ending
from olmo_rl.store.folder import RunFolder
from tests.jobs import mishap, train_tiny


def print_to_a_closed_terminal():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it would be ignored, and the run respects that.
    ours, terminal = pty.openpty()
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    os.close(ours)


def test_a_closed_terminal_saves_the_run(tmp_path, capsys):
    run = tmp_path / "run"
    job = train_tiny(run, mishap("SIGHUP", "pre_optim_step", 2), prepare=print_to_a_closed_terminal)
    assert job.wait() == [129]
    assert RunFolder(run).checkpoint_steps() == [2]
    assert read_ending(run) == Ending(Outcome.INTERRUPTED, 2, "SIGHUP received")
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert ">stopped<" in page and ">SIGHUP received<" in page


def test_a_run_whose_updates_are_all_skipped_fails_however_short(tmp_path, capsys):
    run, verifier = tmp_path / "run", tmp_path / "huge.py"
    verifier.write_text("def score(completion, truth): return 1e30 * (sum(map(ord, completion)) % 7)")
    command = ["train", "tiny", f"--save-folder={run}", f"--data_loader.rewards.verifiers.digits={verifier}:score"]
    for steps, last_step in [(2, 2), (2, 2), (30, 8)]:
        assert main([*command, f"--steps={steps}"]) == 1
        assert f"The last {last_step} of the run's {last_step} updates were skipped" in capsys.readouterr().err
        ending = read_ending(run)
        assert (ending.outcome, ending.step, ending.skipped_updates) == (Outcome.FAILED, last_step, last_step)
        assert not (run / "hf").exists()

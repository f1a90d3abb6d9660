"""The benchmarks still run, and give both sides the same work. No time is asserted."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.full
@pytest.mark.timeout(600)
def test_both_sides_do_the_same_work_on_a_tiny_model(tmp_path):
    command = [sys.executable, ROOT / "scripts/bench/run.py", "engine", "arithmetic", "--model=tiny-llama"]
    options = ["--repeats=1", "--steps=2", f"--json={tmp_path / 'results'}"]
    subprocess.run(command + options, check=True)
    results = json.loads((tmp_path / "results").read_text())
    for row, work in ("engine", "tokens"), ("arithmetic", "steps"):
        (ours,), (peer,) = results[row]["ours"], results[row]["peer"]
        assert ours[work] == peer[work] > 0

"""Tests a second in the sandbox, against starting an unconfined Python for each test. One at a time. Prints JSON.

python scripts/bench/sandbox.py [--mbpp FILE] [--stdio FILE]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from olmo_rl.rewards.programs.tests import same_output
from olmo_rl.sandbox.runner import Sandbox

FUNCTION = """from collections import Counter
from typing import List

def most_common(numbers: List[int]) -> int:
    return Counter(numbers).most_common(1)[0][0]
"""
SCRIPT = "import sys\nprint(sum(map(int, sys.stdin.read().split())))"

Task = tuple[str, list[Any]]
"""A program and its tests."""


def sandboxed(sandbox: Sandbox, program: str, tests: list[Any]) -> int:
    if isinstance(tests[0], str):
        return sum(outcome.passed for outcome in sandbox.run_tests(program, tests))
    runs = [sandbox.run(program, test["input"]) for test in tests]
    return sum(run.ok and same_output(run.stdout, test["output"]) for run, test in zip(runs, tests, strict=True))


def fresh_python(program: str, tests: list[Any]) -> int:
    passed = 0
    for test in tests:
        source, stdin = (f"{program}\n{test}", "") if isinstance(test, str) else (program, test["input"])
        run = subprocess.run([sys.executable, "-c", source], input=stdin, capture_output=True, text=True)
        passed += run.returncode == 0 and (isinstance(test, str) or same_output(run.stdout, test["output"]))
    return passed


def cpu_seconds() -> float:
    """Of this process, the fork servers, and all that either has waited for."""
    servers = psutil.Process().children()
    return sum(os.times()[:4]) + sum(sum(server.cpu_times()[:4]) for server in servers)


def compare(sandbox: Sandbox, tasks: list[Task]) -> dict[str, float]:
    """The two take turns, ten tasks at a time, so that a change in load touches both."""
    ways: dict[str, Callable[..., int]] = {"sandbox": lambda *task: sandboxed(sandbox, *task), "python": fresh_python}
    seconds, cpu, passed = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)
    sandboxed(sandbox, *tasks[0])
    for first in range(0, len(tasks), 10):
        for name, way in ways.items():
            cpu_before, started = cpu_seconds(), time.perf_counter()
            passed[name] += sum(way(*task) for task in tasks[first : first + 10])
            seconds[name] += time.perf_counter() - started
            cpu[name] += cpu_seconds() - cpu_before
    if passed["sandbox"] != passed["python"]:
        raise SystemExit(f"The verdicts differ: {passed}")
    tests = sum(len(tests) for _, tests in tasks)
    rates = {f"{name}_per_second": round(tests / seconds[name], 1) for name in ways}
    costs = {f"{name}_cpu_ms": round(1000 * cpu[name] / tests, 1) for name in ways}
    speedups = {"speedup": seconds["python"] / seconds["sandbox"], "speedup_by_cpu": cpu["python"] / cpu["sandbox"]}
    return {"tests": tests, **rates, **costs, **{name: round(ratio, 1) for name, ratio in speedups.items()}}


def read(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbpp", type=Path, help="the first 50 of these too: JSON lines with `code` and `test_list`")
    parser.add_argument("--stdio", type=Path, help="these too: JSON lines with `tests`, and `programs` with `program`")
    args = parser.parse_args()
    workloads: dict[str, list[Task]] = {
        "code": [(FUNCTION, [f"assert most_common([{n}, 1, {n}]) == {n}" for n in range(16)])] * 6,
        "code_stdio": [(SCRIPT, [{"input": f"{n} {n}", "output": str(2 * n)} for n in range(16)])] * 6,
    }
    if args.mbpp:
        workloads["mbpp"] = [(row["code"], row["test_list"]) for row in read(args.mbpp)[:50]]
    if args.stdio:
        rows = read(args.stdio)
        workloads["stdio"] = [(each["program"], row["tests"]) for row in rows for each in row["programs"]]
    with Sandbox() as sandbox:
        print(json.dumps({name: compare(sandbox, tasks) for name, tasks in workloads.items()}, indent=2))


if __name__ == "__main__":
    main()

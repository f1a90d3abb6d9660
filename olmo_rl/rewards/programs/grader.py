"""From a program's test results to its score, and the worker's part: getting those results in the sandbox."""

import functools
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from olmo_rl.processes.child import scratch_folder
from olmo_rl.rewards import clock
from olmo_rl.rewards.programs.tests import read_tests, same_output
from olmo_rl.rewards.protocol import Fault, Score
from olmo_rl.rewards.settings import CodeSettings
from olmo_rl.sandbox.fork_server import SandboxError
from olmo_rl.sandbox.runner import Outcome, Sandbox
from olmo_rl.sandbox.watch import Limits


def score_outcomes(outcomes: Iterable[Outcome], tests: int, settings: CodeSettings) -> Score:
    """It stops reading once the threshold is out of reach."""
    passed = failed = 0
    credit = 0.0
    for outcome in outcomes:
        if outcome.passed:
            passed += 1
            credit += max(0.0, 1 - outcome.cpu_seconds / settings.cpu_seconds) if settings.time_penalty else 1
        else:
            failed += 1
        if (tests - failed) / tests < settings.pass_threshold:
            break
    return Score(credit / tests if passed / tests >= settings.pass_threshold else 0.0, correct=passed == tests)


def grade(kind: str, settings: CodeSettings, program: str, ground_truth: Any) -> Score | Fault:
    tests = read_tests(kind, ground_truth)
    for _ in range(2):
        try:
            with closing(_run_tests(kind, settings, program, tests)) as outcomes:
                return score_outcomes(outcomes, len(tests), settings)
        except SandboxError as error:
            fault = Fault(str(error), "crash")
    return fault


@functools.cache
def _sandbox(unconfined: bool) -> Sandbox:
    return Sandbox(unconfined=unconfined, folder=scratch_folder())


def _run_tests(kind: str, settings: CodeSettings, program: str, tests: list[Any]) -> Generator[Outcome, None, None]:
    sandbox = _sandbox(settings.unconfined)
    if kind == "code":
        with closing(sandbox.run_tests(program, tests, Limits(settings.cpu_seconds, settings.memory_mb))) as outcomes:
            for outcome in outcomes:
                clock.restart()
                yield outcome
        return
    for test in tests:
        limits = Limits(settings.cpu_seconds, settings.memory_mb, output_bytes=(1 << 20) + 4 * len(test["output"]))
        run = sandbox.run(program, test["input"], limits)
        clock.restart()
        yield Outcome(run.ok and same_output(run.stdout, test["output"]), run.cpu_seconds)

"""Trains the tiny recipe on two learners and two Ray engines while killing, stopping and slowing its processes.

First come the faults, a few steps apart. Then the run goes on undisturbed, so that a leak would show. It fails on a
hang, a step recorded twice or not at all, an unclean audit, a process left behind, or memory that grows.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil

from olmo_rl.store.audit import audit
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics

FAULTS = ("kill an engine", "kill a verifier", "slow a rank", "kill a learner", "SIGTERM")
PATIENCE_SECONDS = 180
MAX_GROWTH = 0.03
SETTINGS = [
    "--save-every=3",
    "--max-staleness=2",
    "--train_module.optim.lr=1e-4",  # The task must not get solved.
    "--data_loader.engine.ray=true",
    "--data_loader.engine.count=2",
    "--data_loader.engine.max_restarts=1000",
]


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Hang: waited {PATIENCE_SECONDS} s for {what}.")
        time.sleep(0.05)


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Attempt:
    """One start of the same torchrun command."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        command += ["-m", "olmo_rl", "train", "tiny", f"--save-folder={folder.path}", f"--steps={steps}", *SETTINGS]
        self._folder, self._started = folder, time.time()
        self._seen: set[psutil.Process] = set()
        with folder.path.with_suffix(".log").open("a") as log:
            self.launcher = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def step(self) -> int:
        """The last step that this attempt took, or 0."""
        steps = self._folder.rollout_steps()
        with contextlib.suppress(FileNotFoundError):
            if steps and self._folder.rollouts(steps[-1]).stat().st_mtime > self._started:
                return steps[-1]
        return 0

    def advance(self, steps: int) -> None:
        goal = self.step() + steps
        wait_for(lambda: self.step() >= goal or self.launcher.poll() is not None, "a step")
        if self.launcher.poll() is not None:
            raise SystemExit(f"The run ended by itself, with status {self.launcher.returncode}.")

    def processes(self, mark: str = "") -> list[psutil.Process]:
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.launcher.children(recursive=True):
                self._seen.add(process)
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [process] if mark in " ".join(process.cmdline()) else []
        return found

    def pick(self, mark: str, rng: random.Random) -> psutil.Process:
        found: list[psutil.Process] = []
        wait_for(lambda: found.extend(self.processes(mark)) or found, f"a process of {mark}")
        return rng.choice(found)

    def megabytes(self) -> float:
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 2**20

    def wait_for_exit(self) -> float:
        started = time.monotonic()
        wait_for(lambda: self.launcher.poll() is not None, "the run to end")
        seconds = time.monotonic() - started
        wait_for(lambda: not any(map(is_running, self._seen)), "its processes to end")
        return seconds

    def kill(self) -> None:
        for process in [*self.processes(), self.launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def strike(attempt: Attempt, fault: str, rng: random.Random) -> bool:
    """Whether the fault ends the attempt."""
    marks = {"kill an engine": "engines.remote.host", "kill a verifier": "rewards.worker"}
    victim = attempt.pick(marks.get(fault, "olmo_rl train"), rng)
    if fault == "SIGTERM":
        rng.choice([victim, attempt.launcher]).terminate()
    elif fault == "slow a rank":
        victim.suspend()
        time.sleep(rng.uniform(0.5, 3))
        victim.resume()
    else:
        victim.send_signal(signal.SIGKILL)
    return fault in ("SIGTERM", "kill a learner")


def soak(folder: RunFolder, faults: int, calm_steps: int, seed: int) -> dict[str, object]:
    rng, started = random.Random(seed), time.monotonic()
    plan = [FAULTS[index % len(FAULTS)] for index in range(faults)]
    rng.shuffle(plan)
    exit_seconds, memory = [0.0], []
    attempt = None
    try:
        for fault in plan:
            attempt = attempt or Attempt(folder, steps=10**6)
            attempt.advance(rng.randint(2, 9))
            time.sleep(rng.uniform(0, 0.3))
            print(f"step {attempt.step()}: {fault}", file=sys.stderr, flush=True)
            if strike(attempt, fault, rng):
                exit_seconds.append(attempt.wait_for_exit())
                attempt = None
        if attempt is not None:
            attempt.advance(2)
            attempt.launcher.terminate()
            attempt.wait_for_exit()
        steps = max(folder.rollout_steps()) + calm_steps
        attempt = Attempt(folder, steps)
        while attempt.launcher.poll() is None and (step := attempt.step()) < steps - 1:
            wait_for(lambda: attempt.step() > step or attempt.launcher.poll() is not None, "a step")
            memory.append(attempt.megabytes())
        attempt.wait_for_exit()
    finally:
        if attempt is not None:
            attempt.kill()

    verdict, quarter = audit(folder), max(1, len(memory) // 4)
    early, late = median(memory[quarter : 2 * quarter]), median(memory[-quarter:])
    checks = {
        "the last attempt failed": attempt.launcher.returncode != 0,
        "metrics.jsonl lacks or repeats a step": [r["step"] for r in read_metrics(folder.metrics)]
        != list(range(1, steps + 1)),
        "memory grew": late > early * (1 + MAX_GROWTH),
    }
    return {
        "steps": steps,
        "faults": Counter(plan),
        "slowest_exit_seconds": round(max(exit_seconds), 1),
        "megabytes": {"second_quarter": round(early), "last_quarter": round(late)},
        "audit": verdict.summary(),
        "minutes": round((time.monotonic() - started) / 60, 1),
        "problems": verdict.problems + [problem for problem, found in checks.items() if found],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--calm-steps", type=int, default=300, help="undisturbed steps at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-folder", type=Path, help="a new folder; by default a temporary one")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    folder = RunFolder(args.save_folder or Path(tempfile.mkdtemp(prefix="soak-"), "run"))
    folder.path.mkdir(parents=True)
    print(f"The run prints to {folder.path.with_suffix('.log')}", file=sys.stderr)
    result = soak(folder, args.faults, args.calm_steps, args.seed)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["problems"]))


if __name__ == "__main__":
    main()

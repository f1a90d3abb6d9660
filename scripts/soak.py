"""Trains the tiny recipe, with a tool, on two learners, while striking its processes and damaging its files.

First come the faults, a few steps apart. Then the run goes on undisturbed, so that a leak would show. It fails on a
hang, a step recorded twice or not at all, a deleted record, an unclean audit, a process left behind, a stop that did
not save, or memory that grows.
"""

import argparse
import enum
import hashlib
import json
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil
from soak_attempts import MAX_CHECKPOINTS, Attempt, ForkedAttempt, TorchrunAttempt, is_running, wait_for

from olmo_rl.store.audit import audit
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics

MAX_GROWTH = 0.03
ENDLESS = 10**6


class Fault(enum.StrEnum):
    KILL_ENGINE = "kill an engine"
    KILL_TORCHRUN = "kill torchrun"
    KILL_VERIFIER = "kill a verifier"
    STOP_VERIFIER = "stop a verifier"
    KILL_TOOL = "kill a tool"
    STOP_TOOL = "stop a tool"
    SLOW_RANK = "slow a rank"
    SIGHUP = "SIGHUP"
    DAMAGE = "damage a checkpoint"
    KILL_LEARNER = "kill a learner"
    SIGTERM = "SIGTERM"
    FREEZE_LOADING = "freeze a rank while it loads"


IN_A_HUNDRED = {
    Fault.KILL_ENGINE: 4,
    Fault.KILL_TORCHRUN: 2,
    Fault.KILL_VERIFIER: 22,
    Fault.KILL_TOOL: 10,
    Fault.STOP_VERIFIER: 14,
    Fault.STOP_TOOL: 4,
    Fault.SLOW_RANK: 22,
    Fault.SIGHUP: 5,
    Fault.DAMAGE: 5,
    Fault.KILL_LEARNER: 6,
    Fault.SIGTERM: 4,
    Fault.FREEZE_LOADING: 2,
}
"""How often each is planned. Those that cost a slow start, or the watchdog's 35 s, are the rarer."""
ENDINGS = (Fault.KILL_TORCHRUN, Fault.SIGHUP, Fault.KILL_LEARNER, Fault.SIGTERM, Fault.FREEZE_LOADING)


def plan_attempts(faults: int, rng: random.Random) -> list[list[Fault]]:
    """Each attempt's faults, of which the last ends it. A short soak has each kind once, as far as it goes."""
    deck = []
    for round_number in range(max(IN_A_HUNDRED.values())):
        deck += [fault for fault, count in IN_A_HUNDRED.items() if count > round_number]
    drawn = [deck[index % len(deck)] for index in range(faults)]
    attempts = [[fault] for fault in drawn if fault in ENDINGS]
    rng.shuffle(attempts)
    training = [attempt for attempt in attempts if attempt != [Fault.FREEZE_LOADING]]
    under_torchrun = [attempt for attempt in attempts if attempt == [Fault.KILL_TORCHRUN]]
    for fault in drawn:
        if fault not in ENDINGS:
            rng.choice(under_torchrun if fault is Fault.KILL_ENGINE else training).insert(0, fault)
    return attempts


class Soak:
    def __init__(self, folder: RunFolder, seed: int) -> None:
        self.folder = folder
        self.rng = random.Random(seed)
        self.struck: Counter[str] = Counter()
        self.problems: list[str] = []
        self.slowest_exit = 0.0
        self._records: set[bytes] = set()

    def run_attempt(self, faults: list[Fault]) -> None:
        start = TorchrunAttempt if faults[-1] is Fault.KILL_TORCHRUN else ForkedAttempt
        attempt = start(self.folder, ENDLESS)
        damages = faults.count(Fault.DAMAGE)
        try:
            for fault in faults:
                if fault is not Fault.DAMAGE:
                    self._strike(attempt, fault, checkpoints_needed=damages + 1 if damages else 0)
            self.slowest_exit = max(self.slowest_exit, attempt.wait_for_exit())
        finally:
            attempt.kill()
        is_orderly = faults[-1] in (Fault.SIGTERM, Fault.SIGHUP, Fault.KILL_TORCHRUN)
        if is_orderly and self.folder.checkpoint_steps()[-1:] != [attempt.step()]:
            self.problems.append(f"step {attempt.step()} was not saved after: {faults[-1]}")
        self._note_records()
        for _ in range(damages):
            self._damage_the_last_checkpoint()

    def _strike(self, attempt: Attempt, fault: Fault, checkpoints_needed: int) -> None:
        if fault is not Fault.FREEZE_LOADING:
            attempt.advance(self.rng.randint(1, 4))
            while len(self.folder.checkpoint_steps()) < min(checkpoints_needed, MAX_CHECKPOINTS):
                attempt.advance(2)
            time.sleep(self.rng.uniform(0, 0.3))
        self._count(fault, attempt.step())
        attempt.processes()  # Notes them all, before any becomes an orphan.
        learner = self.rng.choice(attempt.learners)
        if fault is Fault.KILL_ENGINE:
            self._pick(attempt, "olmo_rl.engines.remote.host").kill()
        elif fault is Fault.KILL_VERIFIER:
            self._pick(attempt, "olmo_rl.rewards.worker").kill()
        elif fault is Fault.STOP_VERIFIER:
            self._pick(attempt, "olmo_rl.rewards.worker").suspend()
        elif fault is Fault.KILL_TOOL:
            self._pick(attempt, "olmo_rl.envs.tools.worker").kill()
        elif fault is Fault.STOP_TOOL:
            self._pick(attempt, "olmo_rl.envs.tools.worker").suspend()
        elif fault is Fault.SLOW_RANK:
            learner.suspend()
            time.sleep(self.rng.uniform(0.5, 3))
            learner.resume()
        elif fault is Fault.KILL_LEARNER:
            learner.kill()
        elif fault is Fault.KILL_TORCHRUN:
            assert isinstance(attempt, TorchrunAttempt)
            attempt.torchrun.kill()
        elif fault is Fault.FREEZE_LOADING:
            self._freeze_while_loading(attempt, learner)
        else:
            learner.send_signal(signal.Signals[fault.name])

    def _count(self, fault: Fault, step: int) -> None:
        self.struck[fault] += 1
        print(f"fault {self.struck.total()}, at step {step}: {fault}", file=sys.stderr, flush=True)

    def _pick(self, attempt: Attempt, module: str) -> psutil.Process:
        found: list[psutil.Process] = []
        wait_for(lambda: found.extend(attempt.processes(module)) or found, f"a process of {module}")
        return self.rng.choice(found)

    def _freeze_while_loading(self, attempt: Attempt, learner: psutil.Process) -> None:
        log = str(self.folder.log.resolve())
        wait_for(lambda: log in [file.path for file in learner.open_files()], "a rank to begin loading")
        learner.suspend()
        others = [other for other in attempt.learners if other != learner]
        wait_for(lambda: not any(map(is_running, others)), "the other ranks to give up")
        learner.kill()  # As torchrun would, now that one has exited.
        if "died or froze" not in attempt.output():
            self.problems.append("a frozen rank was not named")

    def _damage_the_last_checkpoint(self) -> None:
        """The run must refuse it. The soak then does as the message says."""
        step = self.folder.checkpoint_steps()[-1]
        self._count(Fault.DAMAGE, step)
        file = self.rng.choice(sorted(self.folder.checkpoint(step).glob("*/*")))
        content = bytearray(file.read_bytes())
        place = self.rng.randrange(len(content))
        if self.rng.random() < 0.5:
            content[place] ^= 0xFF
        else:
            del content[place:]
        file.write_bytes(content)

        attempt = ForkedAttempt(self.folder, ENDLESS)
        try:
            attempt.wait_for_exit()
        finally:
            attempt.kill()
        _, offered, command = attempt.output().rpartition("goes on from that after: ")
        if attempt.statuses() != [2, 2] or not offered:
            raise SystemExit(f"{file} was damaged, and the run did not offer an earlier checkpoint.")
        _, source, target = shlex.split(command)
        os.rename(source, tempfile.mkdtemp(prefix=f"{Path(target).name}-", dir=self.folder.path))

    def _note_records(self) -> None:
        self._records |= self._stored_records("")

    def _stored_records(self, below: str) -> set[bytes]:
        digests = set()
        for pattern in ("rollouts/step*.parquet", "witness/step*.json", "hf/step??????/*.safetensors"):
            for file in self.folder.path.glob(below + pattern):
                digests.add(hashlib.sha256(file.name.encode() + file.read_bytes()).digest())
        return digests

    def run_undisturbed(self, calm_steps: int) -> dict[str, int]:
        """Ends the run, checks its folder, and returns the memory of all its processes, early and late."""
        steps = max(self.folder.rollout_steps(), default=0) + calm_steps
        attempt, memory = TorchrunAttempt(self.folder, steps), []
        try:
            while not attempt.has_ended() and (step := attempt.step()) < steps - 1:
                wait_for(lambda: attempt.step() > step or attempt.has_ended(), "a step")
                memory.append(attempt.megabytes())
            attempt.wait_for_exit()
        finally:
            attempt.kill()

        quarter = max(1, len(memory) // 4)
        early, late = median(memory[quarter : 2 * quarter] or memory), median(memory[-quarter:])
        lost = self._records - self._stored_records("") - self._stored_records("earlier-*/")
        recorded_steps = [row["step"] for row in read_metrics(self.folder.metrics)]
        checks = {
            "the last attempt failed": attempt.statuses() != [0],
            "metrics.jsonl lacks or repeats a step": recorded_steps != list(range(1, steps + 1)),
            f"{len(lost)} records were deleted": bool(lost),
            "memory grew": late > early * (1 + MAX_GROWTH),
        }
        self.problems += [problem for problem, found in checks.items() if found]
        return {"second_quarter": round(early), "last_quarter": round(late)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least 2")
    parser.add_argument("--calm-steps", type=int, default=300, help="undisturbed steps at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-folder", type=Path, help="a new folder; by default a temporary one")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    folder = RunFolder(args.save_folder or Path(tempfile.mkdtemp(prefix="soak-"), "run"))
    folder.path.mkdir(parents=True)
    print(f"The run prints to {folder.path.with_suffix('.log')}", file=sys.stderr)

    started, soak = time.monotonic(), Soak(folder, args.seed)
    for faults in plan_attempts(args.faults, soak.rng):
        soak.run_attempt(faults)
    megabytes = soak.run_undisturbed(args.calm_steps)
    verdict = audit(folder)
    result = {
        "steps": verdict.steps,
        "faults": soak.struck,
        "slowest_exit_seconds": round(soak.slowest_exit, 1),
        "megabytes": megabytes,
        "audit": verdict.summary(),
        "minutes": round((time.monotonic() - started) / 60, 1),
        "problems": verdict.problems + soak.problems,
    }
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["problems"]))


if __name__ == "__main__":
    main()

"""A user's verifiers, good and bad."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

from olmo_rl import Fault, Score, Verifier


def obey(completion, ground_truth):
    """Does what the completion says."""
    match completion.split():
        case ["hang", *note]:
            child = subprocess.Popen(["sleep", "600"])
            if note:
                Path(note[0]).write_text(f"{os.getpid()} {child.pid}")
            return 7**7**7**7 > 0  # inside C code, where no Python signal handler runs
        case ["segfault"]:
            os.kill(os.getpid(), 11)
        case ["exit"]:
            sys.exit(0)
        case ["hoard"]:
            return len(bytearray(1 << 30)) > 0
        case ["raise"]:
            raise KeyError("no such unit")
        case ["nothing"]:
            return None
        case ["sleep", seconds]:
            time.sleep(float(seconds))
            return 1
    print("a verifier's chatter")
    return float(completion)


class Length:
    def __init__(self):
        self.per_letter = 0.25

    async def __call__(self, completion, ground_truth):
        await asyncio.sleep(0)
        return self.per_letter * len(completion)


def context(completion, ground_truth, truncated, messages):
    return ground_truth["base"] + 10 * truncated + len(messages[0]["content"])


def broken_comparison(completion, ground_truth):
    from olmo_rl.rewards import grading
    from olmo_rl.rewards.equivalence import symbolic

    symbolic.same_formula = None
    return grading.math(completion, ground_truth)


def countdown(completion, nums, target):
    used = sorted(map(int, completion.split("+")))
    return {"reward": used == sorted(nums) and sum(used) == target, "terms": len(used)}


class Meeting(Verifier):
    """Gives no verdict until as many samples as the ground truth says are under way at once."""

    async def start(self):
        self.present, self.full = 0, asyncio.Event()

    async def verify(self, attempt):
        self.present += 1
        if self.present >= attempt.ground_truth:
            self.full.set()
        await self.full.wait()
        return Fault("It is down.", "crash") if attempt.completion == "down" else Score(0.5, {"part": 2}, correct=True)


async def obey_async(completion, ground_truth):
    if completion == "wait":
        await asyncio.sleep(600)
    return obey(completion, ground_truth)


def start_daemon(completion, ground_truth):
    return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

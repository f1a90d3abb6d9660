"""Environments as users write them."""

import asyncio
import os
import random
import signal
import sqlite3
import sys
import time
from pathlib import Path

from olmo_rl import Env, EnvStep


class TwoTurns(Env):
    """Asks again, and pays for an odd reply. It has the run signalled in the step that $SIGNAL_AT_STEP counts to."""

    steps_in_this_process = 0

    def __init__(self, answer):
        self.wanted, self.turns = answer, 0

    def reset(self, seed):
        return f"Code {random.Random(seed).randrange(10)}."

    def step(self, message):
        TwoTurns.steps_in_this_process += 1
        if str(TwoTurns.steps_in_this_process) == os.environ.get("SIGNAL_AT_STEP"):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3)  # So the save finds this episode between its turns.
        self.turns += 1
        reward = self.turns * 10 + len(message["content"]) % 2
        return EnvStep(f"{self.wanted} more<|im_end|>", reward=reward, done=self.turns == 2)


class Scripted:
    """Does what the policy's reply says."""

    def __init__(self, log=None):
        self.log, self.database = log, sqlite3.connect(":memory:")  # It refuses calls from other threads.

    def step(self, message):
        self.database.execute("select 1")
        actions = {
            "raise": lambda: 1 / 0,
            "exit": sys.exit,
            "hang": lambda: time.sleep(30),
            "tuple": lambda: ("obs", 1.0, False),
            "nan": lambda: EnvStep(reward=float("nan")),
            "long": lambda: EnvStep("start " + "x" * 10**6 + " end"),
            "again": lambda: EnvStep("Again.", reward=0.25),
        }
        return actions.get(message["content"], lambda: EnvStep(reward=1.0))()

    def close(self):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write("closed\n")


class Blocking:
    async def step(self, message):
        if message["content"] == "block":
            time.sleep(30)
        await asyncio.sleep(0)
        return EnvStep(reward=1.0)


class Cancelling:
    async def step(self, message):
        if message["content"] == "cancel":
            request = asyncio.create_task(asyncio.sleep(30))
            request.cancel()
            await request
        return EnvStep(reward=1.0)


class Unseeded(Env):
    def reset(self):
        return str(random.random())


class HalfSaved(Env):
    def save(self):
        return 1

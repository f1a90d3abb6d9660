"""The soak's two ways to start the same run on two learners, and what it can see of their processes."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from olmo_rl.cli.main import main
from olmo_rl.store.folder import RunFolder

PATIENCE_SECONDS = 300
LEARNERS = 2
MAX_CHECKPOINTS = 5
SETTINGS = [
    "--save-every=3",
    "--max-staleness=2",
    "--train_module.optim.lr=1e-4",  # The task must not get solved.
    f"--trainer.callbacks.checkpointer.max_checkpoints={MAX_CHECKPOINTS}",
    "--trainer.callbacks.export.every=20",
    "--data_loader.rewards.timeout=2",
    "--data_loader.engine.max_restarts=1000",
    "--model=tiny-agent",
    f"--data_loader.tools=[{Path(__file__).with_name('soak_tool.py')}:peek]",
    "--data_loader.tool_format=tags",
    "--data_loader.describe_tools=false",
    "--data_loader.max_turns=2",
    "--data_loader.max_turn_tokens=8",
    "--data_loader.call_seconds=2",
    "--max-tokens=64",
]
RAY_ENGINES = ["--data_loader.engine.ray=true", "--data_loader.engine.count=2"]


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Hang: waited {PATIENCE_SECONDS} s for {what}.")
        time.sleep(0.1)


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Attempt:
    """One start of the run, until all its processes have ended."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        self.folder = folder
        self.log = folder.path.with_suffix(".log")
        self.arguments = ["train", "tiny", f"--save-folder={folder.path}", f"--steps={steps}", *SETTINGS]
        self.learners: list[psutil.Process] = []
        self._started = time.time()
        self._log_start = self.log.stat().st_size if self.log.exists() else 0
        self._seen: set[psutil.Process] = set()

    def statuses(self) -> list[int | None]:
        """Those of the processes that the soak itself started."""
        raise NotImplementedError

    def output(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def step(self) -> int:
        """The last step that this attempt took, or 0."""
        steps = self.folder.rollout_steps()
        with contextlib.suppress(FileNotFoundError):
            if steps and self.folder.rollouts(steps[-1]).stat().st_mtime > self._started:
                return steps[-1]
        return 0

    def has_ended(self) -> bool:
        return any(status is not None for status in self.statuses())

    def advance(self, steps: int) -> None:
        wait_for(lambda: self.step() or self.has_ended(), "the first step")
        goal = self.step() + steps - 1
        wait_for(lambda: self.step() >= goal or self.has_ended(), "a step")
        if self.has_ended():
            raise SystemExit(f"The run ended by itself, with the statuses {self.statuses()}.")

    def processes(self, command_part: str = "") -> list[psutil.Process]:
        """The living ones among those that it has started so far."""
        for learner in self.learners:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(learner.children(recursive=True))
        found = []
        for process in sorted(self._seen, key=lambda process: process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_running(process) and command_part in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def megabytes(self) -> float:
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 2**20

    def wait_for_exit(self) -> float:
        """The seconds until the learners were gone. Nothing else may stay behind them."""
        started = time.monotonic()
        wait_for(lambda: not any(map(is_running, self.learners)) and None not in self.statuses(), "the run to end")
        seconds = time.monotonic() - started
        wait_for(lambda: not any(map(is_running, self._seen)), "its processes to end")
        return seconds

    def kill(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class TorchrunAttempt(Attempt):
    """As on a cluster: under torchrun, with two engines on Ray."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        super().__init__(folder, steps)
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={LEARNERS}"]
        command += [f"--master-port={free_port()}", "-m", "olmo_rl", *self.arguments, *RAY_ENGINES]
        with self.log.open("a") as log:
            self.torchrun = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self._seen.add(self.torchrun)
        wait_for(lambda: len(self.torchrun.children()) == LEARNERS or self.has_ended(), "torchrun's workers")
        self.learners = self.torchrun.children()
        self._seen.update(self.learners)

    def statuses(self) -> list[int | None]:
        return [self.torchrun.poll()]


_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["olmo_rl.run.start", "olmo_core.nn.hf", "transformers.modeling_utils"])


class ForkedAttempt(Attempt):
    """With the embedded engine, and learners that fork from a server that has done the imports: ten times quicker."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        super().__init__(folder, steps)
        port = free_port()
        self._ranks = []
        for rank in range(LEARNERS):
            self._ranks.append(_FORK_SERVER.Process(target=_run_rank, args=(rank, port, self.arguments, self.log)))
            self._ranks[-1].start()
            self.learners.append(psutil.Process(self._ranks[-1].pid))
        self._seen.update(self.learners)

    def statuses(self) -> list[int | None]:
        return [rank.exitcode for rank in self._ranks]


def _run_rank(rank: int, port: int, arguments: list[str], log: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(LEARNERS), LOCAL_WORLD_SIZE=str(LEARNERS))
    os.environ.update(NUM_NODES="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(arguments))

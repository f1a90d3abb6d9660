"""The command line in real processes, one for each rank, and a callback that makes things go wrong in them."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass

import psutil
import torch
from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import Callback

from olmo_rl.cli.main import main
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.nn.config import ModelConfig
from olmo_rl.run.codec import decode
from olmo_rl.store.audit import audit
from olmo_rl.store.folder import RunFolder, find_checkpoint
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.model_record import read_model_record
from tests.conftest import ROOT
from tests.ranks import CONTEXT, free_port, rank_environment

EVAL = ["--eval.sets.digits=olmo_rl.recipes.tasks:digit_requests", "--eval.verifier=digits", "--eval.every=2"]
STAGGERED = "--data_loader.engine.max_sequences=20"
"""Sequences then end at different times, so that some are under way at each update."""


def _rank_main(environment, argv, log, prepare):
    os.setsid()
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(main(argv))


class Job:
    """`olmo-rl ARGV`, under way. No launcher stands by, so the ranks must end by themselves."""

    def __init__(self, folder, *argv, ranks=1, prepare=None, environment=None):
        port = free_port()
        self._logs = [folder.with_name(f"{folder.name}.{rank}.log") for rank in range(ranks)]
        argv = [*map(str, argv), "--save-folder", str(folder)]
        self.processes = []
        for rank, log in enumerate(self._logs):
            variables = os.environ | (environment or {}) | (rank_environment(rank, ranks, port) if ranks > 1 else {})
            self.processes.append(CONTEXT.Process(target=_rank_main, args=(variables, argv, log, prepare)))
            self.processes[-1].start()

    def output(self, rank=0):
        return self._logs[rank].read_text()

    def wait(self, timeout=150):
        """The exit statuses by rank."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0.0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in statuses, f"hung: {statuses}\n{self.output()}"
        return statuses

    def succeed(self, timeout=150):
        assert not any(self.wait(timeout)), "\n".join(map(self.output, range(len(self.processes))))
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def train_tiny(folder, *flags, **options):
    return Job(folder, "train", "tiny", *flags, **options)


def verifier(name):
    """The flag that rewards the tiny task with a function of `verifiers.py`."""
    return f"--data_loader.rewards.verifiers.digits={ROOT}/tests/verifiers.py:{name}"


def wait_until(condition, timeout=100):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def metric(folder, name):
    return [row[name] for row in read_metrics(folder / "metrics.jsonl")]


def assert_whole(folder, steps):
    """Each step is recorded once, and the audit is clean."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, steps + 1))
    assert RunFolder(folder).rollout_steps() == list(range(1, steps + 1))
    assert audit(RunFolder(folder)).problems == []


def assert_learned(folder):
    scores = metric(folder, "scores")
    assert scores[0] < 0.2 and scores[-1] > 0.6, scores


def weights_of(folder):
    """The master weights, with every bit."""
    from safetensors.torch import load_file

    out = folder.with_name(f"{folder.name}-{time.monotonic_ns()}")
    checkpoint = find_checkpoint(folder)
    export_checkpoint(decode(read_model_record(checkpoint), ModelConfig, "model"), checkpoint, out, merge=True)
    return {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}


def same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    assert first and first.keys() == second.keys()
    return all(torch.equal(first[name], second[name]) for name in first)


def mishap(action, hook, step, rank=0):
    """The flag that adds a `Mishap` to a run."""
    fields = {"_CLASS_": "tests.jobs.Mishap", "action": action, "hook": hook, "at": step, "rank": rank}
    return f"--trainer.callbacks.mishap={json.dumps(fields)}"


@dataclass
class Mishap(Callback):
    """In one hook of one step on one rank: a signal by name, `raise` or `hang`."""

    action: str
    hook: str
    at: int
    rank: int = 0

    def post_attach(self):
        setattr(self, self.hook, self._strike)

    def _strike(self, *_):
        if (self.step, get_rank()) != (self.at, self.rank):
            return
        if self.action == "raise":
            raise KeyError("the first cause")
        if self.action == "hang":
            time.sleep(3600)
        os.killpg(0, signal.Signals[self.action])

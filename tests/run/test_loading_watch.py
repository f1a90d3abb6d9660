"""A rank that freezes or blocks before training starts hangs nobody."""

import functools
import os
import signal
import time

import pytest

from olmo_rl.distributed import watchdog
from olmo_rl.run.config import RunConfig
from tests.jobs import train_tiny


def freeze(config):
    os.killpg(0, signal.SIGSTOP)


def block(config):
    time.sleep(3600)


def load_on_rank_1_with(build):
    watchdog.SILENCE_SECONDS = 6
    if os.environ["RANK"] == "1":
        RunConfig.build = build


@pytest.mark.parametrize(
    "build, finding",
    [
        (freeze, "Rank 1 died or froze while loading"),
        pytest.param(block, "is stuck while loading", marks=pytest.mark.full),
    ],
)
def test_loading_is_watched(tmp_path, build, finding):
    prepare = functools.partial(load_on_rank_1_with, build)
    job = train_tiny(tmp_path / "run", "--train_module.watchdog_seconds=10", ranks=2, prepare=prepare)
    try:
        job.processes[0].join(100)
        assert job.processes[0].exitcode == 1 and finding in job.output(0).rpartition("olmo-rl: error:")[2]
    finally:
        job.kill()

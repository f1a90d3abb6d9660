import asyncio
import contextlib
import os
from pathlib import Path

import psutil
import pytest

from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.peer import Peer, launch_here
from tests.conftest import ROOT
from tests.engines.waiting import asynchronous, living
from tests.ranks import rank_environment


@contextlib.asynccontextmanager
async def echo(launch=launch_here):
    peer = Peer("Echo")
    try:
        await peer.start(
            "tests.processes.echo",
            lambda module, more, stop: launch(module, {"PYTHONPATH": str(ROOT), **more}, stop),
            "127.0.0.1",
        )
        yield peer
    finally:
        await peer.close()


@asynchronous
async def test_errors_keep_their_kind_and_cancelling_reaches_the_other_side():
    async with echo() as peer:
        with pytest.raises(UsageError, match="^bad$"):
            await peer.call("fail", ValueError("bad"))
        with pytest.raises(RunError, match="Echo failed: broken"):
            await peer.call("fail", OSError("broken"))
        waiting = asyncio.create_task(peer.call("wait"))
        await asyncio.sleep(0)
        assert not await peer.call("was_cancelled")
        waiting.cancel()
        await asyncio.wait([waiting])
        assert await peer.call("was_cancelled")


@asynchronous
async def test_a_child_does_not_take_itself_for_a_learner(monkeypatch):
    rank = {**rank_environment(0, 2, 1234), "TORCHELASTIC_USE_AGENT_STORE": "True", "GROUP_RANK": "0"}
    for name, value in {**rank, "RANKING": "kept"}.items():
        monkeypatch.setenv(name, value)
    async with echo() as peer:
        seen = await peer.call("environment")
    assert seen["RANKING"] == "kept" and not seen.keys() & {*rank, "OLMO_RL_CALLER"}


@pytest.mark.parametrize("victim", ["child", "backup", "keeper", "frozen"])
@asynchronous
async def test_nothing_is_left_of_a_process_however_it_ends(victim):
    async with echo() as peer:
        scratch = Path((await peer.call("environment"))["OLMO_RL_SCRATCH"])
        child, *grandchildren = map(psutil.Process, await peer.call("spawn"))
        family = [*child.parents()[:2], child, *grandchildren]
        assert scratch.is_dir() and os.getsid(child.pid) != os.getsid(0)
        waiting = asyncio.create_task(peer.call("wait"))
        if victim == "frozen":
            for process in family:
                process.suspend()
            await peer.close()
        else:
            family[["backup", "keeper", "child"].index(victim)].kill()
        with pytest.raises(RunError, match="^Echo "):
            await waiting
    assert not living(family) and not scratch.exists()


@asynchronous
async def test_a_connection_with_another_key_is_closed_and_does_not_take_the_place():
    async def launch(module, variables, stop):
        address, port, key = variables["OLMO_RL_CALLER"].split()
        reader, writer = await asyncio.open_connection(address, int(port))
        writer.write(b"x" * len(key))
        assert await reader.read() == b""
        writer.close()
        return await launch_here(module, variables, stop)

    async with echo(launch) as peer:
        assert await peer.call("was_cancelled") is False


@asynchronous
async def test_a_process_that_never_calls_back_is_an_error_that_points_to_its_output(monkeypatch, tmp_path):
    monkeypatch.setenv("OLMO_RL_LOG_FILE", str(tmp_path / "train.log"))
    peer = Peer("Nobody")
    with pytest.raises(RunError, match="Nobody ended with exit status 1. Its output is in .*train.log"):
        await peer.start("no_such_module", launch_here, "127.0.0.1")
    assert "No module named no_such_module" in peer.quoted_output
    assert "No module named no_such_module" in (tmp_path / "train.log").read_text()

"""Real Ray, on loopback. Ray only counts GPUs and names them to its workers, so these need none."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from olmo_rl.engines.ray.node import RayNode
from olmo_rl.engines.ray.site import RaySite
from olmo_rl.errors import RunError, UsageError
from tests.conftest import ROOT
from tests.engines.waiting import asynchronous, engine_processes, living, until
from tests.processes.test_peer import echo
from tests.ranks import free_port, rank_environment


def on_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def sockets_off_loopback(processes):
    sockets = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    assert sockets
    return [one for one in sockets if not all(map(on_loopback, filter(None, (one.laddr, one.raddr))))]


@pytest.fixture(scope="module")
def cluster():
    """A head with one GPU and a worker node with four. The worker starts first."""
    address, before = f"127.0.0.1:{free_port()}", psutil.Process().children(recursive=True)
    with contextlib.ExitStack() as nodes, ThreadPoolExecutor() as threads:
        worker = threads.submit(nodes.enter_context, RayNode(address, head=False, gpus=list("4567"), token="right"))
        head = nodes.enter_context(RayNode(address, head=True, gpus=["2"], token="right", nodes=2, timeout=120))
        assert worker.result().alive and head.alive
        processes = [child for child in psutil.Process().children(recursive=True) if child not in before]
        yield address, processes
    assert not living(processes)


@pytest.fixture
def address(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "right")
    return cluster[0]


@asynchronous
async def test_each_engine_has_gpus_of_its_own_on_one_node_and_keeps_them_when_restarted(address, cluster):
    async with RaySite(address, count=2, gpus_each=2) as site:
        seen = []
        for index in (0, 1, 0):
            async with echo(functools.partial(site.launch, index)) as peer:
                environment = await peer.call("environment")
                seen.append(sorted(environment["CUDA_VISIBLE_DEVICES"].split(",")))
                assert environment["HOME"] == str(Path.home())
                family = list(map(psutil.Process, await peer.call("spawn")))
                assert not sockets_off_loopback(cluster[1] + family)
            assert not living(family)
    assert sorted(seen[0] + seen[1]) == list("4567") and seen[2] == seen[0]


@asynchronous
async def test_a_killed_or_frozen_actor_takes_its_engine_along_and_frees_its_gpu(address):
    async with RaySite(address, count=1, gpus_each=1) as site:
        for fault in ("kill", "suspend", None):
            async with asyncio.timeout(60), echo(functools.partial(site.launch, 0)) as peer:
                child = psutil.Process((await peer.call("spawn"))[0])
                actor = child.parents()[2]
                assert actor.name().startswith("ray::")
                if fault:
                    getattr(actor, fault)()
                if fault == "kill":
                    with pytest.raises(RunError):
                        await peer.call("wait")
            await until(lambda: not living([child, actor]), 60)  # noqa: B023


@asynchronous
async def test_engines_that_cannot_be_placed_fail_at_once(address):
    with pytest.raises(UsageError, match="room for 0 of the 1 engines: each needs 5 GPUs on one node.*have 4, 1"):
        await RaySite(address, count=1, gpus_each=5).__aenter__()


@asynchronous
async def test_an_engine_is_refused_a_learners_gpu():
    async with RaySite(None, count=1, gpus_each=1, local_gpus=["3"], learner_gpus=["3"]) as site:
        with pytest.raises(RunError, match="GPU 3, which a learner has"):
            await echo(functools.partial(site.launch, 0)).__aenter__()


@asynchronous
async def test_the_cluster_refuses_another_token(address, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(UsageError, match="RAY_AUTH_TOKEN must be the cluster's token"):
        await RaySite(address, count=1, gpus_each=0).__aenter__()


@asynchronous
async def test_an_address_where_nothing_listens_is_a_usage_error():
    with pytest.raises(UsageError, match="No Ray cluster answers"):
        await RaySite(f"127.0.0.1:{free_port()}", count=1, gpus_each=0).__aenter__()


@pytest.mark.parametrize("address", ["auto", "ray://127.0.0.1:1", "127.0.0.1:port", ":1", "127.0.0.1:70000"])
def test_a_malformed_address_is_named(address):
    with pytest.raises(UsageError, match="must have the form host:port"):
        RaySite(address, count=1, gpus_each=0)


def test_a_cluster_across_machines_needs_a_token(monkeypatch, tmp_path):
    monkeypatch.setattr("olmo_rl.engines.ray.node.is_loopback", lambda host: False)
    monkeypatch.setattr("olmo_rl.engines.ray.site.is_loopback", lambda host: False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError, match="needs a token"):
        RayNode("127.0.0.1:1", head=True)
    with pytest.raises(UsageError, match="Set RAY_AUTH_TOKEN"):
        RaySite("127.0.0.1:1", count=1, gpus_each=0)


@asynchronous
async def test_signals_to_the_group_spare_the_engines_and_kill_9_of_the_driver_leaves_nothing():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.engines.ray.driver"],
        cwd=ROOT,
        env=os.environ | rank_environment(0, 2, free_port()) | {"TORCHELASTIC_USE_AGENT_STORE": "True"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as driver:
        try:
            assert driver.stdout.readline() == "ready False\n"
            family = psutil.Process(driver.pid).children(recursive=True)
            assert not sockets_off_loopback([psutil.Process(driver.pid), *family])
            (raylet,) = [process for process in family if process.name() == "raylet"]
            home = Path(raylet.environ()["HOME"])
            assert (home / "ray_bootstrap_config.yaml").read_text() == "{}"
            assert not any(word.endswith("dashboard.py") for line in living(family) for word in line)

            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(driver.pid, number)
                assert driver.stdout.readline() == f"{number.name} 3 0\n"
            (engine,) = engine_processes(psutil.Process(driver.pid))
            actor, rays_keeper = engine.parents()[2], psutil.Process(os.getsid(raylet.pid))
            engine.suspend()
            # The worst order: the actor has time to end by itself, and kills the engine's keeper as it does.
            rays_keeper.suspend()
        finally:
            driver.kill()
    try:
        await until(lambda: not living([actor]), 60)
    finally:
        rays_keeper.resume()
    await until(lambda: not living(family), 60)
    assert not home.exists()

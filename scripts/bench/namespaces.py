"""A small cluster on one Linux machine: each engine in a network namespace, behind a link of limited speed."""

import asyncio
import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping

from olmo_rl.processes.child import Exit
from olmo_rl.processes.peer import launch_here

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_INSIDE = "OLMO_RL_BENCH_NAMESPACE"


def run_again_in_a_namespace() -> bool:
    """Replaces this program with itself in a namespace of its own, and says there True. False where that cannot be."""
    if _INSIDE in os.environ:
        return True
    if not all(map(shutil.which, ["unshare", "ip", "tc"])) or subprocess.run([*_UNSHARE, "true"]).returncode:
        return False
    os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.argv], os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"})


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


class NamespaceSite:
    """Every machine, the learner's too, sends at most `megabits` a second to one switch."""

    address = "10.77.0.1"

    def __init__(self, count: int, megabits: int) -> None:
        self._count = count
        self._limit = f"root tbf rate {megabits}mbit burst 1mb latency 100ms"
        self._home = f"/proc/self/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}"
        self._holders: list[subprocess.Popen[bytes]] = []

    async def __aenter__(self) -> None:
        run("ip link set lo up", "ip link add name switch type bridge", f"ip address add {self.address}/24 dev switch")
        # What the switch only forwards does not pass its own queue.
        run("ip link set dev switch up", f"tc qdisc add dev switch {self._limit}")
        for index in range(self._count):
            # A namespace lasts as long as a process is in it. This one answers once it is, and ends with its input.
            holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._holders.append(holder)
            os.write(holder.stdin.fileno(), b".")
            holder.stdout.read(1)
            there = f"nsenter --target {holder.pid} --net"
            run(
                f"ip link add name port{index} type veth peer name card netns {holder.pid}",
                f"ip link set dev port{index} master switch up",
                f"{there} ip link set lo up",
                f"{there} ip address add 10.77.0.{index + 2}/24 dev card",
                f"{there} ip link set dev card up",
                f"{there} tc qdisc add dev card {self._limit}",
            )

    async def __aexit__(self, *_: object) -> None:
        for holder in self._holders:
            holder.communicate()

    async def launch(self, index: int, module: str, variables: Mapping[str, str], stop: asyncio.Event) -> Exit:
        # A process gets the namespace of the thread that starts it, which `launch_here` does before it first waits.
        loop = asyncio.get_running_loop()
        loop.call_soon(_enter_namespace, f"/proc/{self._holders[index].pid}/ns/net")
        launching = asyncio.create_task(launch_here(module, variables, stop))
        loop.call_soon(_enter_namespace, self._home)
        return await launching


def _enter_namespace(path: str) -> None:
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")

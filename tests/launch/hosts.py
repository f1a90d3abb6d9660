"""Two hosts on one machine: network namespaces that reach each other and nothing else."""

import contextlib
import subprocess
import uuid

import pytest

INTERFACE = "wire0"
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts():
    """Gives the namespaces' names."""
    names = [f"olmo-rl-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        ip("link", "add", INTERFACE, "netns", names[0], "type", "veth", "peer", INTERFACE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def processes_on(host):
    return {int(pid) for pid in ip("netns", "pids", host).split()}

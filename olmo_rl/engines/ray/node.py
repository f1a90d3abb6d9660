"""Starts one machine's part of a Ray cluster, which contacts nothing outside the cluster and cannot outlive us."""

import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from olmo_rl.engines._upstream import start_ray_node
from olmo_rl.engines.ray_address import parse_address
from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.child import Child, scratch_folder
from olmo_rl.processes.keeper import POLL_SECONDS
from olmo_rl.processes.output import output_hint

ENGINE_NODE = "olmo_rl_engine_node"
"""A resource of Ray's that marks the nodes with no learner."""


def split_address(address: str) -> tuple[str, int]:
    """The IP address and port of `host:port`."""
    host, port = parse_address(address)
    try:
        return socket.gethostbyname(host), port
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The host of the Ray address '{address}' cannot be found: {error}") from None


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to another. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return probe.getsockname()[0]


def ray_environment(host: str, token: str | None) -> dict[str, str]:
    """What a process must have in its environment before it imports Ray, for a cluster whose head is at `host`."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, 0 keeps Ray on loopback on any system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if is_loopback(host) else "1",
        "RAY_worker_niceness": "0",
        "RAY_enable_worker_prestart": "0",
        # Ray would kill an engine when the learner, which it does not manage, fills the machine's memory.
        "RAY_memory_monitor_refresh_ms": "0",
        **({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {}),
    }


def start_node(host: str, port: int, *, head: bool, gpus: int, for_engines: bool = False) -> Any:
    """Starts Ray's processes as children of this one, which must be a `Child`. A head's port 0 is any free one."""
    # Ray asks cloud metadata addresses where it is running unless it finds this file. Engines get the real home back.
    os.environ["OLMO_RL_HOME"] = os.path.expanduser("~")
    os.environ["HOME"] = str(scratch_folder())
    (scratch_folder() / "ray_bootstrap_config.yaml").write_text("{}")
    return start_ray_node(
        head=head,
        node_ip_address=address_towards(host, port or 1),
        num_cpus=0,
        num_gpus=gpus,
        resources={ENGINE_NODE: 1000} if for_engines else {},
        object_store_memory=80 * 2**20,  # Just above Ray's least: nothing is stored there.
        temp_dir=str(scratch_folder()),
        **({"gcs_server_port": port} if head else {"gcs_address": f"{host}:{port}"}),
    )


class RayNode:
    """A context manager that runs the head at `address`, or a worker node that joins it.

    `gpus` are entries of CUDA_VISIBLE_DEVICES. Entering returns once `nodes` nodes have joined, and raises RunError
    after `timeout` seconds. A cluster on loopback needs no `token`; any other does. If some nodes are `for_engines`,
    engines that need no GPU go to those only.
    """

    def __init__(
        self,
        address: str,
        *,
        head: bool,
        gpus: Sequence[str] = (),
        token: str | None = None,
        nodes: int = 1,
        for_engines: bool = False,
        timeout: float = 600.0,
    ) -> None:
        host, port = split_address(address)
        if is_loopback(host):
            host = "127.0.0.1"  # Ray takes any other loopback address for a public one.
        elif not token:
            raise UsageError(f"A Ray cluster at {address} needs a token, or anyone who reaches it can run code on it.")
        self.environment = {"RAY_ADDRESS": f"{host}:{port}", **ray_environment(host, token)}
        """What a run needs in its environment to use this cluster."""
        self._variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
            "OLMO_RL_RAY_NODE": json.dumps(
                {
                    "host": host,
                    "port": port,
                    "head": head,
                    "gpus": len(gpus),
                    "nodes": nodes,
                    "for_engines": for_engines,
                }
            ),
        }
        self._timeout = timeout

    @property
    def alive(self) -> bool:
        return self._child.alive

    def __enter__(self) -> Self:
        self._child = Child(__name__, variables={**self.environment, **self._variables})
        deadline = time.monotonic() + self._timeout
        try:
            while not (self._child.scratch / "ready").exists():
                if not self.alive:
                    raise RunError(
                        f"Ray could not start for {self.environment['RAY_ADDRESS']}. {output_hint()}"
                        + self._child.end().quoted_output()
                    )
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The Ray cluster at {self.environment['RAY_ADDRESS']} was not up after {self._timeout:g} s. "
                        "Check that every node has started and can reach that address."
                    )
                time.sleep(POLL_SECONDS)
        except BaseException:
            self._child.end()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._child.end()


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _run_node(host: str, port: int, head: bool, gpus: int, nodes: int, for_engines: bool) -> str:
    import ray

    if head and is_listening(host, port):
        return f"Ray's port {port} is in use."
    while not head and not is_listening(host, port):
        time.sleep(POLL_SECONDS)
    node = start_node(host, port, head=head, gpus=gpus, for_engines=for_engines)
    if nodes > 1:
        with ray.init(node.address, log_to_driver=False, logging_level="ERROR"):
            while sum(other["Alive"] for other in ray.nodes()) < nodes:
                time.sleep(POLL_SECONDS)
    (scratch_folder() / "ready").touch()
    while not (dead := node.dead_processes()):
        time.sleep(1)
    return f"Ray's {dead[0][0]} has ended."


if __name__ == "__main__":
    sys.exit(_run_node(**json.loads(os.environ.pop("OLMO_RL_RAY_NODE"))))

"""What each replica of a Beaker job runs: Ray on the engines' GPUs, and torchrun on the learners'.

The first thing to go wrong anywhere, a signal or a failure, becomes the exit status of every replica. Learners then get
SIGTERM, on which they save, and Ray stays up until the leader's learners have ended.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from olmo_rl.engines.ray.node import RayNode
from olmo_rl.errors import RunError, UsageError
from olmo_rl.launch.replicas import Replicas

SAVE_SECONDS = 1200.0
"""How long learners have to save after a signal, unless Beaker ends them sooner."""
FAILURE_SECONDS = 120.0
"""The same after a failure, when they may be waiting for a rank that is gone."""

_INFINIBAND_HOSTS = ("jupiter", "ceres", "titan")
_INFINIBAND = {"NCCL_IB_HCA": "^=mlx5_bond_0", "NCCL_SOCKET_IFNAME": "ib"}


def engine_gpus(environment: Mapping[str, str], learners: int) -> list[str]:
    """This node's GPUs after its learners', as CUDA_VISIBLE_DEVICES names them."""
    count = int(environment.get("BEAKER_ASSIGNED_GPU_COUNT", 0))
    if 0 < count < learners:
        raise RunError(f"This node has {count} GPUs for its {learners} learners.")
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [str(index) for index in range(count)])[learners:count]


class Node:
    """`learners` has a number for each of the first replicas, and `train` is what torchrun gives to Python."""

    def __init__(self, replicas: Replicas, learners: list[int], ray: bool, train: list[str]) -> None:
        self._replicas, self._learners, self._uses_ray, self._train = replicas, learners, ray, train
        self._own = learners[replicas.rank] if replicas.rank < len(learners) else 0
        self._status: int | None = None
        self._deadline = float("inf")
        self._ray: RayNode | None = None
        self._torchrun: subprocess.Popen[bytes] | None = None
        self._ranks: list[psutil.Process] = []

    def run(self, meeting_file: Path) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._end(128 + number, f"got {signal.Signals(number).name}"))
        with contextlib.ExitStack() as self._stack:
            try:
                self._replicas.join(meeting_file, lambda: self._status is not None)
                if self._uses_ray and self._status is None:
                    self._start_ray()
                if self._own and self._status is None:
                    self._start_torchrun()
                self._watch()
            except (RunError, UsageError, OSError) as error:
                self._end(1, f"failed: {error}")
            finally:
                self._kill_learners()
                self._replicas.announce(1 if self._status is None else self._status)
                self._replicas.close()
        return self._status or 0

    def _end(self, status: int, cause: str) -> None:
        if self._status is None:
            self._status = status
            self._deadline = time.monotonic() + (SAVE_SECONDS if status > 128 else FAILURE_SECONDS)
            os.write(2, f"olmo-rl: replica {self._replicas.rank} {cause}\n".encode())  # Safe in a signal handler.

    def _listen(self) -> None:
        if (status := self._replicas.listen()) is not None:
            causes = {0: "is done", 1: "stops, since another replica failed or was lost"}
            self._end(status, causes.get(status, "stops, since another replica got a signal"))

    def _start_ray(self) -> None:
        """In a thread, since it waits for all nodes, one of which may be failing."""
        replicas = self._replicas
        ray = RayNode(
            f"{replicas.leader}:{replicas.meeting.ray_port}",
            head=replicas.rank == 0,
            gpus=engine_gpus(os.environ, self._own),
            token=replicas.meeting.token,
            nodes=replicas.count,
        )

        def start() -> None:
            try:
                self._ray = self._stack.enter_context(ray)
            except Exception as error:
                self._end(1, f"failed: {error}")

        threading.Thread(target=start, daemon=True).start()
        while self._ray is None and self._status is None:
            self._listen()

    def _start_torchrun(self) -> None:
        replicas = self._replicas
        options = {
            "nnodes": len(self._learners),
            "node-rank": replicas.rank,
            "nproc-per-node": self._own,
            "master-addr": replicas.leader,
            "master-port": replicas.meeting.torch_port,
        }
        command = [sys.executable, "-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in options.items())]
        environment = {**os.environ, **(self._ray.environment if self._ray else {})}
        environment["NUM_NODES"] = str(len(self._learners))  # OLMo-core's HSDP has a replica for each.
        self._torchrun = subprocess.Popen([*command, *self._train], env=environment, start_new_session=True)

    def _watch(self) -> None:
        leads, told = self._replicas.rank == 0, False
        while time.monotonic() < self._deadline:
            code = self._torchrun.poll() if self._torchrun else 0
            if code is None:
                self._find_ranks()
            elif code or leads:
                self._end(1 if code else 0, "failed: its learners' error is above" if code else "is done")
            if self._status and not told:
                told = True
                self._replicas.announce(self._status)
                self._stop_learners()
            if code is not None and (leads or not self._replicas.connected):
                return
            self._listen()
            if self._ray is not None and not self._ray.alive:
                self._end(1, "failed: its Ray node has ended")

    def _find_ranks(self) -> None:
        """They lead sessions of their own, so once torchrun is gone, only this list leads to them."""
        known = len(self._ranks) == self._own and all(rank.is_running() for rank in self._ranks)
        if self._torchrun is not None and self._torchrun.poll() is None and not known:
            with contextlib.suppress(psutil.Error):
                self._ranks = psutil.Process(self._torchrun.pid).children()

    def _stop_learners(self) -> None:
        """Directly: given the signal, torchrun would kill them 30 seconds later, in the middle of their checkpoint."""
        if self._torchrun is not None and len(self._ranks) < self._own:
            self._torchrun.terminate()
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error):
                rank.terminate()

    def _kill_learners(self) -> None:
        if self._torchrun is not None:
            self._find_ranks()
            self._torchrun.kill()
            self._torchrun.wait()
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error):
                rank.kill()


def main(save_folder: str) -> int:
    """The working directory is the bundle's `work/`."""
    rank, count = int(os.environ.get("BEAKER_REPLICA_RANK", 0)), int(os.environ.get("BEAKER_REPLICA_COUNT", 1))
    leader = os.environ["BEAKER_LEADER_REPLICA_HOSTNAME"] if count > 1 else "127.0.0.1"
    if count > 1 and os.environ.get("BEAKER_NODE_HOSTNAME", "").startswith(_INFINIBAND_HOSTS):
        # OLMo-core sets these for learners only, and the engines receive weights over the same network.
        os.environ.update(_INFINIBAND | os.environ)
    layout = json.loads(Path("../layout.json").read_text())
    train = ["-m", "olmo_rl", "train", "olmo_rl_job.py", f"--save-folder={save_folder}"]
    node = Node(Replicas(rank, count, leader), layout["learners"], layout["ray"], train)
    return node.run(Path(save_folder, f".replicas-{os.environ.get('BEAKER_EXPERIMENT_ID', 'job')}.json"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

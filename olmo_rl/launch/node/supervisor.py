"""What each replica of a Beaker job runs: Ray on the engines' GPUs, the judge on its own, and the learners.

The first thing to go wrong anywhere, a signal or a failure, becomes the exit status of every replica. Learners then get
SIGTERM, on which they save, and Ray and the judge stay up until the leader's learners have ended.
"""

import contextlib
import hashlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from olmo_rl.engines.ray.node import RayNode, address_towards
from olmo_rl.errors import RunError, UsageError
from olmo_rl.launch.node.judge import JudgeServer
from olmo_rl.launch.node.manifest import Manifest
from olmo_rl.launch.node.replicas import Replicas
from olmo_rl.launch.node.variables import learner_variables, network_variables, node_gpus
from olmo_rl.launch.node.workers import NodeWorkers
from olmo_rl.processes.child import Child
from olmo_rl.store.files import read_json

SAVE_SECONDS = 285.0
"""How long learners have to save after a signal. Beaker kills the job after about 300 seconds."""
FAILURE_SECONDS = 120.0
"""The same after a failure, when they may be waiting for a rank that is gone."""
GPU_TEST_SECONDS = 300.0
"""Nearly all of it is the first import of torch from Weka."""


class NodeSupervisor:
    """`program` is what Python is given: on each learner, or once for an evaluation. `folder` is shared."""

    def __init__(self, replicas: Replicas, manifest: Manifest, program: list[str], folder: Path) -> None:
        self._replicas, self._manifest, self._program, self._folder = replicas, manifest, program, folder
        self._learners = manifest.learners[replicas.rank] if replicas.rank < len(manifest.learners) else 0
        self._is_last = replicas.rank == replicas.count - 1
        self._gpus = node_gpus(manifest, self._learners, self._is_last)
        self._status: int | None = None
        self._deadline = float("inf")
        self._cleanup = contextlib.ExitStack()
        self._ray: RayNode | None = None
        self._judge: JudgeServer | None = None
        self._workers: NodeWorkers | None = None

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._end(128 + number, f"got {signal.Signals(number).name}"))
        with self._cleanup:
            try:
                for step in (self._meet, self._test_gpus, self._start_judge, self._start_ray, self._start_workers):
                    if self._status is None:
                        step()
                self._watch()
            except (RunError, UsageError, OSError) as error:
                self._end(1, f"failed: {error}")
            finally:
                if self._workers is not None:
                    self._workers.kill()
                self._replicas.announce(1 if self._status is None else self._status)
                self._replicas.close()
        return self._status or 0

    def _end(self, status: int, cause: str) -> None:
        if self._status is None:
            self._status = status
            self._deadline = time.monotonic() + (SAVE_SECONDS if status > 128 else FAILURE_SECONDS)
            self._say(cause)

    def _say(self, message: str) -> None:
        os.write(2, f"olmo-rl: replica {self._replicas.rank} {message}\n".encode())  # Safe in a signal handler.

    def _poll(self) -> None:
        """Takes a moment, and notices whatever has ended: another replica, Ray or the judge."""
        status = self._replicas.listen()
        if status is not None:
            causes = {0: "is done", 1: "stops, since another replica failed or was lost"}
            self._end(status, causes.get(status, "stops, since another replica got a signal"))
        if self._ray is not None and not self._ray.alive:
            self._end(1, "failed: its Ray node has ended")
        if self._judge is not None and self._status is None:
            try:
                self._judge.tend()
            except RunError as error:
                self._end(1, f"failed: {error}")

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until the job is ending."""
        while self._status is None and not condition():
            self._poll()

    def _meet(self) -> None:
        replicas = self._replicas
        meeting_file = self._folder / f".replicas-{os.environ.get('BEAKER_EXPERIMENT_ID', 'job')}.json"
        replicas.join(meeting_file, lambda: self._status is not None)
        self._address = address_towards(socket.gethostbyname(replicas.leader), 1)
        os.environ.update(network_variables(self._address, replicas.count))

    def _test_gpus(self) -> None:
        if not self._manifest.gpus:
            return
        child = Child("olmo_rl.launch.node.gpu_test", arguments=[str(self._manifest.gpus)], to_log=False)
        deadline = time.monotonic() + GPU_TEST_SECONDS
        self._wait_until(lambda: not child.alive or time.monotonic() > deadline)
        if child.alive:
            self._end(1, f"failed: PyTorch did not get an answer from its GPUs in {GPU_TEST_SECONDS:g} s")
        if child.end().status:
            self._end(1, "failed: PyTorch cannot use its GPUs, for the cause above")

    def _start_judge(self) -> None:
        if self._manifest.judge is not None and self._is_last:
            self._judge = JudgeServer(self._manifest.judge, self._gpus.judge, self._address, *self._judge_meeting())
            self._cleanup.callback(self._judge.close)

    def _judge_meeting(self) -> tuple[str, Path]:
        """The judge's key, and the file with its URL. Every replica derives them, and they are new at each start."""
        token = self._replicas.meeting.token
        key, name = (hashlib.sha256(f"{token} {purpose}".encode()).hexdigest() for purpose in ("key", "file"))
        return key, self._folder / f".judge-{name[:12]}.json"

    def _start_ray(self) -> None:
        """In a thread, since it waits for all nodes, one of which may be failing."""
        if not self._manifest.ray:
            return
        replicas = self._replicas
        ray = RayNode(
            f"{replicas.leader}:{replicas.meeting.ray_port}",
            head=replicas.rank == 0,
            gpus=self._gpus.engines,
            token=replicas.meeting.token,
            nodes=replicas.count,
            for_engines=not self._learners,
        )

        def start() -> None:
            try:
                self._ray = self._cleanup.enter_context(ray)
            except Exception as error:
                self._end(1, f"failed: {error}")

        threading.Thread(target=start, daemon=True).start()
        self._wait_until(lambda: self._ray is not None)

    def _start_workers(self) -> None:
        if not self._learners:
            return
        variables = learner_variables(self._manifest, self._gpus)
        if self._ray is not None:
            variables |= self._ray.environment
        if self._manifest.judge is not None:
            key, url_file = self._judge_meeting()
            self._say("waits for the judge's server")
            self._wait_until(url_file.exists)
            if self._status is not None:
                return
            variables |= {"OLMO_RL_JUDGE_URL": read_json(url_file)["url"], self._manifest.judge.key_variable: key}
        if self._manifest.task == "eval":
            self._workers = NodeWorkers([sys.executable, *self._program], variables, ranks=0)
        else:
            self._workers = NodeWorkers([*self._torchrun(), *self._program], variables, ranks=self._learners)

    def _torchrun(self) -> list[str]:
        replicas = self._replicas
        if replicas.count == 1:
            return [sys.executable, "-m", "olmo_rl.distributed.torchrun", f"--nproc-per-node={self._learners}"]
        return [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nproc-per-node={self._learners}",
            f"--nnodes={len(self._manifest.learners)}",
            f"--node-rank={replicas.rank}",
            f"--master-addr={replicas.leader}",
            f"--master-port={replicas.meeting.torch_port}",
        ]

    def _watch(self) -> None:
        """Returns once this node's workers have ended and, on a follower, the leader has left."""
        leads = self._replicas.rank == 0
        has_announced = False
        while time.monotonic() < self._deadline:
            code = 0 if self._workers is None else self._workers.poll()
            if code:
                self._end(1, "failed: its workers' error is above")
            elif code == 0 and leads:
                self._end(0, "is done")
            if self._status and not has_announced:
                has_announced = True
                self._replicas.announce(self._status)
                if self._workers is not None:
                    self._workers.stop()
            if code is not None and (leads or not self._replicas.connected):
                return
            self._poll()
        self._say("is out of time, and kills its workers. The run will resume from its last whole checkpoint")

"""Starts the replicas of a job as Beaker would: on loopback, or each on one of `two_hosts`."""

import contextlib
import os
import subprocess
import time
import uuid

import psutil

from tests.launch.hosts import ADDRESSES


class Replicas:
    """A context manager. Every process that descends from a replica is known by a mark in its environment."""

    def __init__(self, command, count, folder, hosts=None, **environment):
        self.mark = uuid.uuid4().hex
        self.logs = [folder / f"replica{rank}.log" for rank in range(count)]
        beaker = {
            "BEAKER_REPLICA_COUNT": str(count),
            "BEAKER_LEADER_REPLICA_HOSTNAME": ADDRESSES[0] if hosts else "127.0.0.1",
            "BEAKER_ASSIGNED_GPU_COUNT": "0",
            "REPLICA_TEST_MARK": self.mark,
        }
        self.processes = []
        for rank, log in enumerate(self.logs):
            with log.open("w") as stream:
                variables = os.environ | beaker | environment | {"BEAKER_REPLICA_RANK": str(rank)}
                host = ["ip", "netns", "exec", hosts[rank]] if hosts else []
                self.processes.append(subprocess.Popen([*host, *command], env=variables, stdout=stream, stderr=stream))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.left():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self.processes:
            process.wait()
        print(self.output())  # pytest shows it if the test fails.

    def output(self):
        return "\n".join(log.read_text() for log in self.logs)

    def left(self):
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("REPLICA_TEST_MARK") == self.mark]

    def until(self, condition, timeout=200):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            assert any(process.poll() is None for process in self.processes) or condition(), "every replica has ended"
            time.sleep(0.05)

    def statuses(self, timeout=200):
        """Waits for them all, and then for all that they started."""
        self.until(lambda: all(process.poll() is not None for process in self.processes), timeout)
        assert not psutil.wait_procs(self.left(), timeout=10)[1]
        return [process.returncode for process in self.processes]

"""The processes that do a node's work: torchrun and its ranks, or one plain command."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

import psutil


class NodeWorkers:
    """Starts `command`. `ranks` is how many processes it will start as torchrun, or 0 if it is no torchrun."""

    def __init__(self, command: list[str], variables: Mapping[str, str], ranks: int) -> None:
        self._process = subprocess.Popen(command, env={**os.environ, **variables}, start_new_session=True)
        self._expected_ranks = ranks
        self._ranks: list[psutil.Process] = []

    def poll(self) -> int | None:
        """The exit status, once there is one."""
        code = self._process.poll()
        if code is None and self._expected_ranks:
            self._find_ranks()
        return code

    def _find_ranks(self) -> None:
        """They lead sessions of their own, so once torchrun is gone, only this list leads to them."""
        if len(self._ranks) != self._expected_ranks or not all(rank.is_running() for rank in self._ranks):
            with contextlib.suppress(psutil.Error):
                self._ranks = psutil.Process(self._process.pid).children()

    def stop(self) -> None:
        """Asks them to save and end."""
        # Not through torchrun once the ranks exist: it would kill them 30 seconds later, in the middle of the save.
        if not self._ranks or len(self._ranks) < self._expected_ranks:
            self._process.terminate()
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error):
                rank.terminate()

    def kill(self) -> None:
        if self.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error):
                rank.kill()

"""A child process that signals to our process group do not reach, and that cannot outlive us.

A small keeper leads a new session and runs the child in it. When the child ends, or we do, by `kill -9` too, it kills
all that is in the session, frozen or not, and removes the child's scratch folder. Its deputy does so if the keeper is
killed as we end: that is what a Ray actor does to its children on its way out.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

POLL_SECONDS = 0.1


class Tether:
    """Runs `python -m module`. Its output goes to the file that OLMO_RL_LOG_FILE names, or to our standard error."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        # Unix sockets go in the folder, and their paths must be short.
        self.scratch = Path(
            tempfile.mkdtemp(prefix="olmo-rl-", dir=None if len(tempfile.gettempdir()) < 16 else "/tmp")
        )
        self._ended = False
        log_file = os.environ.get("OLMO_RL_LOG_FILE")
        with open(log_file, "ab") if log_file else contextlib.nullcontext(2) as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                env={**environment, "OLMO_RL_MODULE": module, "OLMO_RL_SCRATCH": str(self.scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._keeper.poll() is None

    def end(self) -> int:
        """Returns the child's exit status, in the shell's convention, once nothing of it is left. Idempotent."""
        if not self._ended:
            self._ended = True
            _end_session(self._keeper.pid, self.scratch)
        return _exit_status(self._keeper.wait())


def output_hint() -> str:
    """A sentence for error messages, on where a child's output is."""
    log_file = os.environ.get("OLMO_RL_LOG_FILE")
    return f"Its output is in {log_file}." if log_file else "Its output is above."


def scratch_folder() -> Path:
    """For the child: a private folder that goes when it does."""
    return Path(os.environ["OLMO_RL_SCRATCH"])


def _exit_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _end_session(session: int, scratch: Path) -> None:
    # Bounded, since a process that is stuck in a device driver does not die even of SIGKILL.
    for _ in range(1000):
        killed = False
        for pid in reversed(psutil.pids()):  # The keeper and its deputy last, in case the work falls to them.
            with contextlib.suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == session:
                    killed |= psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
                    os.kill(pid, signal.SIGKILL)
        if not killed:
            break
        time.sleep(0.01)
    shutil.rmtree(scratch, ignore_errors=True)


def _start_deputy() -> None:
    silence, held_by_keeper = os.pipe()
    if os.fork() == 0:
        try:
            os.close(held_by_keeper)
            os.read(silence, 1)
            _end_session(os.getsid(0), scratch_folder())
        finally:
            os._exit(0)


def _keep(parent: int) -> int:
    _start_deputy()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        child = subprocess.Popen([sys.executable, "-P", "-m", os.environ["OLMO_RL_MODULE"]])
        while child.poll() is None and os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        return _exit_status(child.returncode or 0)
    finally:
        _end_session(os.getpid(), scratch_folder())


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1])))

"""The two small processes that stand between a `Child` and its owner, and see that nothing of it is left behind.

    owner -> keeper (leads a new session) -> backup keeper -> child -> whatever the child starts

Each keeper waits until the process below it ends or the one above it is gone, and then kills the whole family.
There are two, since one may be killed together with the owner: a Ray actor does that to its children as it ends.

This file runs as a script, and imports little, because each verifier's start waits for it.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def end_family(session: int, scratch: str) -> None:
    """Kills all in the session and all that they started, frozen or not, but for the session's leader and ourselves.

    Those two go last, because the orphans that they adopt can be found only through them.
    """
    import shutil

    # Bounded, since a process that is stuck in a device driver does not die even of SIGKILL.
    for _ in range(1000):
        living = _living_family(session) - {session, os.getpid()}
        if not living:
            break
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    shutil.rmtree(scratch, ignore_errors=True)


def shell_status(code: int) -> int:
    """Python says -N for a process that signal N ended, and a shell 128 + N."""
    return code if code >= 0 else 128 - code


def _living_family(session: int) -> set[int]:
    import psutil

    members: dict[int, psutil.Process] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid not in members and os.getsid(pid) == session:
                member = members[pid] = psutil.Process(pid)
                members.update((below.pid, below) for below in member.children(recursive=True))
    living = set()
    for pid, member in members.items():
        with contextlib.suppress(psutil.Error):
            if member.status() != psutil.STATUS_ZOMBIE:
                living.add(pid)
    return living


def _adopt_orphans() -> None:
    """Otherwise a daemon that the child starts would pass to init, and be lost to us. Only Linux can do this."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _guard(above: int, below: int) -> int:
    """Returns the exit status of the process `below`, once the whole family has gone."""

    def kill_below(*_: object) -> None:
        with contextlib.suppress(OSError):
            os.kill(below, signal.SIGKILL)

    def watch_above() -> None:
        while os.getppid() == above:
            time.sleep(POLL_SECONDS)
        kill_below()

    signal.signal(signal.SIGTERM, kill_below)
    threading.Thread(target=watch_above, daemon=True).start()
    while True:
        pid, status = os.wait()  # This also reaps the orphans.
        if pid == below:
            end_family(os.getsid(0), os.environ["OLMO_RL_SCRATCH"])
            return shell_status(os.waitstatus_to_exitcode(status))


def _main(owner: int, pid_pipe: int, *descriptors: int) -> int:
    # Not among our arguments, so that a search of the process list for the module finds the child alone.
    command = [sys.executable, "-P", "-u", "-m", *os.environ.pop("OLMO_RL_COMMAND").split("\n")]
    os.set_inheritable(pid_pipe, False)
    keeper = os.getpid()
    _adopt_orphans()
    above, below = owner, os.fork()
    if below == 0:
        _adopt_orphans()
        above, below = keeper, os.posix_spawn(sys.executable, command, os.environ)
        with contextlib.suppress(OSError):
            os.write(pid_pipe, str(below).encode())
    for descriptor in (pid_pipe, *descriptors):
        os.close(descriptor)  # The owner must see them close when the child dies.
    return _guard(above, below)


if __name__ == "__main__":
    os._exit(_main(*map(int, sys.argv[1:])))

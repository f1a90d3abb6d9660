"""The fork server: a process that has never held a secret, a program or a test, and runs one child at a time.

Its messages carry only limits and open descriptors. Each child reads its own work from descriptor 3.
"""

import fcntl
import gc
import importlib
import os
import signal
import site
import socket
import struct
import sys
from contextlib import suppress
from typing import NoReturn

from olmo_rl.sandbox import inside
from olmo_rl.sandbox.channel import Channel
from olmo_rl.sandbox.confinement import MAX_OPEN_FILES, Confinement

REQUEST = struct.Struct("idq")
"""A role, CPU seconds and megabytes, with the child's descriptors 0 to 3."""
STARTED = struct.Struct("q")
"""The child's id."""
ENDED = struct.Struct("qd")
"""Its exit status, negative for a signal, and its CPU seconds."""

# What most programs import. Each further module makes every fork slower.
_PRELOADED = ("bisect", "collections", "functools", "heapq", "itertools", "math", "operator", "re", "string", "typing")


def main(descriptor: int) -> None:
    # At number 3, a child's own descriptor replaces it, and none that we receive can be in the way of another.
    if descriptor != 3:
        os.dup2(descriptor, 3)
        os.close(descriptor)
    control = socket.socket(fileno=3)
    channel = Channel(3)
    # Standard input is a pipe that only our owner holds. The kernel signals us when it closes.
    signal.signal(signal.SIGIO, lambda *_: sys.exit())
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    setup = channel.receive()
    confinement = Confinement(setup["readable"], setup["filters"])
    for module in _PRELOADED:
        importlib.import_module(module)
    sys.path[:] = setup["path"]
    sys.argv[:] = [inside.FILE_NAME]
    site.setquit()
    channel.send(confinement.missing)

    gc.collect()
    gc.freeze()  # Or else each child's first collection would copy every page.
    try:
        while _serve_one(control, confinement):
            pass
    finally:
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        import shutil

        shutil.rmtree(os.getcwd(), ignore_errors=True)


def _serve_one(control: socket.socket, confinement: Confinement) -> bool:
    request, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 4)
    if not request:
        return False
    role, cpu_seconds, memory_mb = REQUEST.unpack(request)
    may_fork = "seccomp" in confinement.missing
    if (child := os.fork()) == 0:
        if may_fork:
            os.setpgid(0, 0)
        _become(role, descriptors, confinement, cpu_seconds, memory_mb)
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        control.sendall(STARTED.pack(child))
        _, status, usage = os.wait4(child, 0)
    except BaseException:
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
        raise
    finally:
        if may_fork:
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)
    control.sendall(ENDED.pack(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime))
    return True


def _become(
    role: int, descriptors: list[int], confinement: Confinement, cpu_seconds: float, memory_mb: int
) -> NoReturn:
    status = 1
    try:
        try:
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
            confinement.apply(cpu_seconds, memory_mb)
            os.closerange(4, MAX_OPEN_FILES)
        except BaseException:
            # Our failure must not pass for the program's. No exit status would do, since a program can give any.
            os.kill(os.getppid(), signal.SIGKILL)
            raise
        status = inside.ROLES[role]()
    finally:
        os._exit(status)

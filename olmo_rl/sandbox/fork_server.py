"""The caller's end of a fork server."""

import functools
import os
import select
import signal
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from olmo_rl.errors import RunError
from olmo_rl.sandbox import inside, scratch
from olmo_rl.sandbox.channel import Channel
from olmo_rl.sandbox.server import ENDED, REQUEST, STARTED
from olmo_rl.sandbox.syscalls import compile_filters

_ANSWER_SECONDS = 60
_BOOT = "import sys; sys.path += sys.argv[2:]; from olmo_rl.sandbox.server import main; main(int(sys.argv[1]))"
_SYSTEM_FILES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache", "/dev/urandom")


class SandboxError(RunError):
    """The sandbox failed. That says nothing about the program."""


class Ending(NamedTuple):
    status: int
    cpu_seconds: float


class ForkServer:
    """Starts one confined child at a time. It is no `processes.Child`, which would inherit our environment."""

    def __init__(self, parent_folder: Path | None) -> None:
        self.folder = tempfile.mkdtemp(prefix="olmo-rl-sandbox-", dir=parent_folder)
        self._child: int | None = None
        self.control, theirs = socket.socketpair()
        package_root = str(Path(__file__).parents[2])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _BOOT, str(theirs.fileno()), package_root, *_library_folders()],
                env=_environment(self.folder),
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            channel = Channel(self.control.fileno())
            channel.send(_setup())
            self._wait_for_answer()
            self.missing: dict[str, str] = channel.receive()
            """Why each layer that does not hold here does not."""
        except (EOFError, OSError, SandboxError):
            raise SandboxError(f"The sandbox did not start. {self.close()}") from None

    def start(self, role: Callable[[], int], descriptors: Sequence[int], cpu_seconds: float, memory_mb: int) -> None:
        """`descriptors` become the child's 0 to 3. `end` must follow."""
        self._child = None
        socket.send_fds(self.control, [REQUEST.pack(inside.ROLES.index(role), cpu_seconds, memory_mb)], descriptors)

    def wait_for_child(self) -> int:
        """Returns its process id. From then on, `control` is readable only when the child has ended."""
        if self._child is None:
            self._child = self._receive(STARTED)[0]
        return self._child

    def has_ended(self, wait_seconds: float = 0) -> bool:
        self.wait_for_child()
        return is_readable(self.control, wait_seconds)

    def end(self) -> Ending:
        """Kills the child if it still runs, and removes what it wrote."""
        if not self.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self.wait_for_child(), signal.SIGKILL)
        ending = Ending(*self._receive(ENDED))
        scratch.empty(self.folder)
        return ending

    def close(self) -> str:
        """Returns what the server printed, which is nothing unless it failed."""
        self.control.close()
        try:
            output = self._process.communicate(timeout=5)[0]  # This closes its standard input, which ends it.
        except subprocess.TimeoutExpired:
            self._process.kill()
            output = self._process.communicate()[0]
        with suppress(OSError):
            scratch.empty(self.folder)
            os.rmdir(self.folder)
        return output.decode(errors="replace")[-2000:]

    def _receive(self, layout: struct.Struct) -> tuple[Any, ...]:
        self._wait_for_answer()
        data = self.control.recv(layout.size, socket.MSG_WAITALL)
        if len(data) < layout.size:
            raise SandboxError("The sandbox's fork server died.")
        return layout.unpack(data)

    def _wait_for_answer(self) -> None:
        if not is_readable(self.control, _ANSWER_SECONDS):
            raise SandboxError(f"The sandbox's fork server did not answer in {_ANSWER_SECONDS} s.")


def is_readable(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _environment(folder: str) -> dict[str, str]:
    environment = {
        "HOME": folder,
        "TMPDIR": folder,
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # The order of a set must not change a reward.
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",  # Each thread would otherwise take 128 MiB of the address space.
        "LD_BIND_NOW": "1",  # Or else each child looks up the C functions that it is the first to call.
    }
    if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python do not start without it.
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment


def _library_folders() -> list[str]:
    """Python's own modules and the installed packages, but not the user's project."""
    standard = sysconfig.get_path("stdlib")
    folders = [standard, os.path.join(standard, "lib-dynload"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return folders


@functools.cache
def _setup() -> dict[str, Any]:
    try:
        filters = compile_filters()
    except (ImportError, OSError, RuntimeError):  # The server reports that seccomp is missing.
        filters = []
    folders = _library_folders()
    readable = [*folders, os.path.join(sys.base_prefix, "lib"), *_SYSTEM_FILES, "/usr/share/zoneinfo"]
    return {"path": folders, "readable": readable, "filters": filters}

"""The layers around a program. The fork server prepares them once, and each child only puts them on."""

import ctypes
import math
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

MAX_FILE_BYTES = 16 << 20
MAX_OPEN_FILES = 64
_STACK_BYTES = 120 << 20
"""Linux keeps 128 MiB free below the stack, so a running process can raise its limit that far."""

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_BPF_INSTRUCTION_BYTES = 8


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """Made in the fork server, whose working directory is the scratch folder."""

    def __init__(self, readable: list[str], filters: list[bytes]) -> None:
        self.missing: dict[str, str] = {}
        """Why each layer that does not hold here does not."""
        self._layers: list[Callable[[], None]] = []
        _lower_limit(resource.RLIMIT_CORE, 0)
        _lower_limit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
        _lower_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, resource.getrlimit(resource.RLIMIT_STACK)[1]))
        if sys.platform != "linux":
            self.missing = dict.fromkeys(("Landlock", "seccomp"), "only Linux has it")
            return
        self._libc = ctypes.CDLL(None)
        self._libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
        self._libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # Neither layer loads without it.
        # With its capabilities, root could raise its limits again.
        if self._libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()):
            self.missing["resource limits"] = "capabilities cannot be dropped"
        self._add_layer("Landlock", lambda: self._landlock(readable), forbidden=lambda: os.listdir("/"))
        self._add_layer("seccomp", lambda: self._seccomp(filters), forbidden=lambda: os.kill(os.getpid(), 0))

    def apply(self, cpu_seconds: float, memory_mb: int) -> None:
        """In the child. There is no way back."""
        # The caller ends a run at its exact limit. This one is for when the caller is held up.
        _lower_limit(resource.RLIMIT_CPU, math.ceil(cpu_seconds) + 1)
        _lower_limit(resource.RLIMIT_AS, memory_mb << 20)
        if sys.platform == "linux":
            self._libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for layer in self._layers:
            layer()

    def _add_layer(self, name: str, prepare: Callable[[], Callable[[], None]], forbidden: Callable[[], object]) -> None:
        """A layer counts only if a child that has put it on is really refused something."""
        try:
            layer = prepare()
        except Exception as error:
            self.missing[name] = getattr(error, "strerror", None) or str(error)
            return
        if (child := os.fork()) == 0:
            is_refused = False
            try:
                layer()
                with suppress(PermissionError):
                    forbidden()
                    os._exit(1)
                is_refused = True
            finally:
                os._exit(0 if is_refused else 1)
        if os.waitpid(child, 0)[1] == 0:
            self._layers.append(layer)
        else:
            self.missing[name] = "the kernel does not enforce it"

    def _landlock(self, readable: list[str]) -> Callable[[], None]:
        from landlock import FSAccess, Ruleset, plumbing

        ruleset = Ruleset()
        for path in filter(os.path.exists, readable):
            listing = FSAccess.READ_DIR if os.path.isdir(path) else 0
            ruleset.allow(path, rules=FSAccess.READ_FILE | listing)
        ruleset.allow(os.devnull, rules=FSAccess.all_file() & ~FSAccess.EXECUTE)
        ruleset.allow(".", rules=FSAccess.all() & ~FSAccess.EXECUTE)
        # Not `ruleset.apply`: each page of Python objects that a child touches is copied, and that touches 150.
        return _checked(self._libc.syscall, plumbing.SYSCALL_RESTRICT_SELF, ruleset._fd, 0)

    def _seccomp(self, filters: list[bytes]) -> Callable[[], None]:
        if not filters:
            raise OSError("libseccomp is not installed")
        self._filters = [_FilterProgram(len(code) // _BPF_INSTRUCTION_BYTES, code) for code in filters]
        load_ours, load_childs = (
            _checked(self._libc.prctl, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(each), 0, 0)
            for each in self._filters
        )
        load_ours()
        return load_childs


def _checked(function: Callable[..., int], *arguments: int) -> Callable[[], None]:
    def call() -> None:
        if function(*arguments):
            raise OSError("the kernel refuses it")

    return call


def _lower_limit(kind: int, value: int) -> None:
    with suppress(ValueError):  # It is lower already, or this is macOS, which has no limit on address space.
        resource.setrlimit(kind, (value, value))

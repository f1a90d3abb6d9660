"""Compiles and loads kernels.c. It takes about a second, once for each kind of machine."""

import ctypes
import functools
import hashlib
import logging
import subprocess
import sys
from pathlib import Path

from olmo_rl.store.cache import cached_folder

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.c")
TARGET = ["-march=native"]
# GCC, because its OpenMP is the one that torch has loaded. Another would bring threads of its own.
_COMPILE = ["gcc", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]

_POINTER, _LONG, _DOUBLE = ctypes.c_void_p, ctypes.c_long, ctypes.c_double
_ARGUMENTS = {
    "product": [_POINTER] * 5 + [_LONG] * 4,
    "add_adapter": [_POINTER] * 5 + [_LONG] * 3,
    "rms_norm": [_POINTER] * 3 + [_LONG] * 3 + [_DOUBLE],
    "rotate": [_POINTER] * 3 + [_LONG] * 3,
    "gate": [_POINTER] * 2 + [_LONG],
    "attend": [_POINTER] * 6 + [_LONG] * 7 + [_DOUBLE],
    "transpose": [_POINTER] * 2 + [_LONG] * 3,
}


@functools.cache
def load_kernels() -> ctypes.CDLL | None:
    """None where they cannot be built, and the engine then decodes with torch alone."""
    if sys.platform != "linux":
        return None
    try:
        library = ctypes.CDLL(str(_build()))
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Decoding without compiled kernels: %s %s", error, getattr(error, "stderr", ""))
        return None
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    return library


def _build() -> Path:
    def compile_into(folder: Path) -> None:
        _run([*_COMPILE, *TARGET, str(SOURCE), "-o", str(folder / "kernels.so"), "-lm"])

    # Machines may share a home folder, so the name depends on what "native" means here.
    features = sorted(_run([*_COMPILE, *TARGET, "-dM", "-E", "-x", "c", "/dev/null"]).splitlines())
    key = hashlib.sha256(repr([features, _COMPILE, SOURCE.read_text()]).encode()).hexdigest()[:16]
    return cached_folder(f"kernels/{key}", compile_into) / "kernels.so"


def _run(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

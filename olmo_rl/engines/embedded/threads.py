"""Taking turns on the same cores."""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1


def release_cpu_threads() -> None:
    """Ends the calling thread's OpenMP workers until its next operation. Call it before another thread takes over.

    While a process has more of them than cores, even idle ones, GNU OpenMP puts its workers to sleep after every
    operation, and each operation pays to wake them.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)

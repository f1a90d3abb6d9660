"""What a child prints: it is passed on, and its end is kept for error messages."""

import contextlib
import os
import threading

LINES_KEPT = 50
_BYTES_KEPT = 16_000


def output_hint(to_log: bool = True) -> str:
    """A sentence for error messages, on where all of a child's output is."""
    log_file = _log_file(to_log)
    return f"Its output is in {log_file}." if log_file else "Its output is above."


class Output:
    """Reads a pipe on a thread, and copies it to the run's log file if `to_log` and there is one, or else to stderr."""

    def __init__(self, pipe: int, to_log: bool) -> None:
        self._kept = b""
        self._thread = threading.Thread(
            target=self._copy, args=(pipe, _log_file(to_log)), name="child-output", daemon=True
        )
        self._thread.start()

    def last_lines(self) -> str:
        """To be asked once the child has ended."""
        self._thread.join(1.0)  # Bounded: a process that could not be killed holds the pipe open.
        return "\n".join(self._kept.decode(errors="replace").splitlines()[-LINES_KEPT:])

    def _copy(self, pipe: int, log_file: str | None) -> None:
        while chunk := os.read(pipe, 1 << 16):
            self._kept = (self._kept + chunk)[-_BYTES_KEPT:]
            # A full disk or a closed terminal must not stop the child.
            with contextlib.suppress(OSError), open(log_file or 2, "ab", closefd=log_file is not None) as destination:
                destination.write(chunk)
        os.close(pipe)


def _log_file(to_log: bool) -> str | None:
    return (os.environ.get("OLMO_RL_LOG_FILE") or None) if to_log else None

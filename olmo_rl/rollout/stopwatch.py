"""Time spent on work that overlaps itself."""

import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    """Adds up the seconds during which at least one `timing` block is open and it is not paused."""

    def __init__(self) -> None:
        self._total = 0.0
        self._open = 0
        self._paused = False
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._add_up()
        self._open += 1
        try:
            yield
        finally:
            self._add_up()
            self._open -= 1

    def set_paused(self, paused: bool) -> None:
        self._add_up()
        self._paused = paused

    def lap(self) -> float:
        """The seconds since the last lap."""
        self._add_up()
        total, self._total = self._total, 0.0
        return total

    def _add_up(self) -> None:
        now = time.perf_counter()
        if self._open and not self._paused:
            self._total += now - self._since
        self._since = now

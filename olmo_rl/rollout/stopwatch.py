"""Time spent on work that overlaps itself."""

import time


class Stopwatch:
    """Adds up the seconds during which it is on."""

    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def set(self, on: bool) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self._total += now - self._since
        self._since = now if on else None

    def lap(self) -> float:
        """The seconds since the last lap."""
        self.set(self._since is not None)
        total, self._total = self._total, 0.0
        return total

"""Files that last as long as their session, so that memory does not grow with a run's steps."""

import contextlib
import hashlib
import shutil
from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path

_LEAST_BYTES = 2**18
"""What an entry counts for at least, which bounds their number too."""


class Scratch:
    """Each entry is a folder. When there are too many bytes, those unused longest go. Only the event loop calls it."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._bytes = 0
        self._holders = Counter[str]()
        self.clear()

    def path(self, key: str) -> Path:
        """A key begins with its session's id and a colon. It may hold a client's text, which the path does not."""
        return self._folder / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]

    def __contains__(self, key: str) -> bool:
        return key in self._sizes

    def add(self, key: str) -> None:
        """Counts a folder that has been written at `path(key)`."""
        size = max(_LEAST_BYTES, sum(file.stat().st_size for file in self.path(key).iterdir()))
        self._bytes += size - self._sizes.pop(key, 0)
        self._sizes[key] = size
        while self._bytes > self._most_bytes:
            oldest = next(other for other in self._sizes if other == key or other not in self._holders)
            if oldest == key:
                break
            self._delete(oldest)

    @contextlib.contextmanager
    def holding(self, key: str) -> Iterator[Path]:
        """Keeps an entry from being deleted to make room."""
        self._sizes.move_to_end(key)
        self._holders[key] += 1
        try:
            yield self.path(key)
        finally:
            self._holders -= Counter([key])

    def drop_session(self, session_id: str) -> None:
        for key in [key for key in self._sizes if key.startswith(f"{session_id}:")]:
            self._delete(key)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _delete(self, key: str) -> None:
        self._bytes -= self._sizes.pop(key)
        shutil.rmtree(self.path(key), ignore_errors=True)

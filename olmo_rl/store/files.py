"""Writing files so that a crash or a full disk never leaves half of one, and moving aside what is in the way."""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from olmo_rl.errors import RunError, UsageError


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: BaseException) -> RunError:
    return RunError(
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. What was saved before is intact. "
        "If the disk is full, free some space; then run the same command to resume."
    )


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name once it is whole."""
    temporary = path.with_name(f".{path.name}.tmp")
    with explaining_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def move_aside(paths: Sequence[Path], root: Path) -> Path:
    """Moves paths below `root` into a new folder `root/earlier-N`, in the same layout, and returns that folder."""
    for number in itertools.count(1):
        aside = root / f"earlier-{number}"
        if not aside.exists():
            break
    for path in paths:
        target = aside / path.relative_to(root)
        with explaining_write_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    return aside


def lock_folder(path: Path, user: str, flag: str) -> BaseFileLock:
    """Keeps other processes out until it is released or this process ends. This process may take it again."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.resolve() / ".lock", is_singleton=True, thread_local=False)
        lock.acquire(timeout=0.2)  # Long enough for `is_locked` to have looked.
    except Timeout:
        raise UsageError(f"Another {user} is using {path}. Stop it, or choose another {flag}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}. Choose another {flag}.") from None
    return lock


def is_locked(path: Path) -> bool:
    """Looks without writing, so it also works on a folder that can only be read."""
    try:
        with (path / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def damaged(path: Path, error: BaseException) -> UsageError:
    return UsageError(f"{path} is missing or damaged ({error}). Restore it from a copy.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from error

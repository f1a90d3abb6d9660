"""Writing files so that a crash or a full disk never leaves half of one, and checking the versions of those read."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. The last whole checkpoint is intact. "
        "If the disk is full, free some space; then run the same command to resume."
    )


def write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with explaining_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def lock_folder(path: Path, user: str, flag: str) -> BaseFileLock:
    """Keeps other processes out until it is released or this process ends. This process may take it again."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.resolve() / ".lock", is_singleton=True, thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another {user} is using {path}. Stop it, or choose another {flag}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}. Choose another {flag}.") from None
    return lock


def check_format(path: Path | str, found: object, known: int) -> None:
    if found != known:
        raise UsageError(f"{path} has format {found!r}, and this olmo-rl reads format {known}. Upgrade olmo-rl.")


def damaged(path: Path, error: BaseException) -> UsageError:
    return UsageError(f"{path} is missing or damaged ({error}). Restore it from a copy.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from error

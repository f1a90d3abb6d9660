"""Fetching from the Hugging Face hub: one process at a time, with retries, into a cache that all of them share."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

BUSY_WAITS = (2, 8, 30, 90, 180)
"""Seconds between tries while the hub is overloaded. Together they outlast its five-minute window of rate limits."""
UNREACHABLE_WAITS = (1, 4)
"""The same where there is no connection at all, which on a laptop is not worth a long wait."""


def split_revision(name: str) -> tuple[str, str | None]:
    """The two parts of "owner/name@revision". A path that exists has no revision, whatever its name."""
    repository, at, revision = name.rpartition("@")
    if at and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repository) and revision and not os.path.exists(name):
        return repository, revision
    return name, None


def is_commit(revision: str | None) -> bool:
    """Whether it is a whole commit hash, which unlike a branch or a tag always names the same files."""
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


@contextlib.contextmanager
def fetching(repository: str) -> Iterator[None]:
    """Lets in one process at a time. Look in the cache first, inside it: the first process fetches for all."""
    from filelock import FileLock
    from huggingface_hub import constants

    path = Path(constants.HF_HUB_CACHE, ".locks", f"olmo-rl--{repository.replace('/', '--')}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A read-only cache has no writer to wait for.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
        yield


def with_retries(repository: str, fetch: Callable[[], T]) -> T:
    """Tries again after a rate limit, a server's error or a lost connection. Any other error is raised at once."""
    failures = 0
    while True:
        try:
            return fetch()
        except Exception as error:
            waits = _waits_after(error)
            if failures >= len(waits):
                raise
            log.warning("Fetching %s failed (%s). Trying again in %d s.", repository, cause_of(error), waits[failures])
            time.sleep(waits[failures])
            failures += 1


def cause_of(error: Exception) -> str:
    """The first line of the hub client's message, which goes on for many."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _waits_after(error: BaseException | None) -> tuple[int, ...]:
    import httpx

    # The hub's client and `datasets` wrap the error of the connection in their own.
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is not None:
            return BUSY_WAITS if status in (408, 429) or status >= 500 else ()
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            return UNREACHABLE_WAITS
        if isinstance(error, httpx.TransportError):
            return BUSY_WAITS
        error = error.__cause__ or error.__context__
    return ()

"""A verifier process. It imports little, so that it starts, and starts again, at once.

Jobs arrive on a socket. Each sample's outcome is appended to a journal file as soon as it is known, but the pool is
woken only at the end of a job. If the worker hangs or dies, the journal tells which sample it was on.
"""

import fcntl
import functools
import inspect
import json
import math
import os
import pickle
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.rewards import clock, verifiers

# The journal has one JSON value a line: a sample's list of scores, an object that describes a failure, or one of these.
WORKING, LOADING = "working", "loading"


def die_with_parent() -> None:
    """Standard input is a pipe that only the parent holds. When it closes, the kernel signals our whole group."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    if sys.platform == "linux":  # this works even while C code hangs
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def limit_memory(megabytes: int) -> None:
    """Counts from what the verifiers' imports have already mapped. Only Linux enforces it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError), open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[0]) * resource.getpagesize() + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


@functools.cache
def event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def grade(checks: list[tuple[str, Callable[..., Any], set[str], Any]], text: str, **extras: Any) -> Any:
    """One sample's entry in the journal."""
    scores = []
    for name, function, wanted, truth in checks:
        try:
            value = function(text, truth, **{key: extras[key] for key in wanted})
            if inspect.isawaitable(value):
                value = event_loop().run_until_complete(value)
        except MemoryError:
            os._exit(1)
        except Exception:
            return {"verifier": name, "error": traceback.format_exc()}
        try:
            scores.append(math.nan if isinstance(value, str | bytes) else float(value))
        except (TypeError, ValueError, OverflowError):
            scores.append(math.nan)
        if not math.isfinite(scores[-1]):
            code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
            place = f'File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}\n' if code else ""
            return {"verifier": name, "fatal": True, "error": f"{place}It returned {value!r:.80}, not a finite number."}
    return scores


def main(channel: int, journal: int) -> None:
    die_with_parent()
    for descriptor in (channel, journal):
        os.set_inheritable(descriptor, False)
    jobs = os.fdopen(channel, "rb")

    def note(entry: Any) -> None:
        os.write(journal, json.dumps(entry).encode() + b"\n")

    @contextmanager
    def untimed() -> Iterator[None]:
        note(LOADING)
        try:
            yield
        finally:
            note(WORKING)

    clock.untimed = untimed
    sys.path[:], implementations, megabytes = pickle.load(jobs)
    loaded = {}
    for name, implementation in implementations.items():
        try:
            loaded[name] = verifiers.load(implementation)
        except Exception as error:
            note({"verifier": name, "error": str(error) if isinstance(error, UsageError) else traceback.format_exc()})
    limit_memory(megabytes)
    while True:
        os.write(channel, b".")
        names, truths, messages, samples = pickle.load(jobs)
        note(WORKING)
        checks = [(name, *loaded[name], truth) for name, truth in zip(names, truths, strict=True)]
        for text, truncated in samples:
            note(grade(checks, text, truncated=truncated, messages=messages))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]), int(sys.argv[2]))

"""A verifier process. It imports little, so that it starts, and starts again, at once.

Jobs arrive on a socket. Each sample's verdict is appended to a journal as soon as it is known, but the pool is woken
only at the end of a job. If the worker hangs or dies, the journal tells which sample it was on.
"""

import functools
import inspect
import json
import os
import pickle
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from olmo_rl.rewards import clock, functions
from olmo_rl.rewards.functions import Function, Shipped
from olmo_rl.rewards.protocol import Attempt, Fault, Score, Unusable, Verdict, Verifier

# The journal has one JSON value a line: a verdict, an answer to the set-up, or one of these.
WORKING, LOADING = "working", "loading"


def encode(verdict: Verdict) -> Any:
    if isinstance(verdict, Score):
        return [verdict.value, verdict.parts, verdict.correct]
    return {"reason": verdict.reason} | ({"kind": verdict.kind} if isinstance(verdict, Fault) else {})


def decode(entry: Any) -> Verdict:
    if isinstance(entry, list):
        return Score(*entry)
    return Fault(**entry) if "kind" in entry else Unusable(**entry)


def limit_memory(megabytes: int) -> None:
    """Counts from what the verifiers' imports have already mapped. Only Linux enforces it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError, OverflowError), open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[0]) * resource.getpagesize() + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


@functools.cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


class Worker:
    def __init__(self, journal: int) -> None:
        self._journal = journal
        self._shipped: dict[str, Shipped] = {}
        self._loaded: dict[str, Function | Verifier] = {}
        self._started: set[str] = set()

    def note(self, entry: Any) -> None:
        os.write(self._journal, json.dumps(entry).encode() + b"\n")

    @contextmanager
    def untimed(self) -> Iterator[None]:
        self.note(LOADING)
        try:
            yield
        finally:
            self.note(WORKING)

    def set_up(self, path: list[str], shipped: dict[str, Shipped], load_now: list[str], memory_mb: int) -> None:
        sys.path[:] = path
        self._shipped = shipped
        for name in load_now:
            try:
                self._loaded[name] = functions.load(name, shipped[name])
                self.note({"name": name, "description": functions.describe(self._loaded[name])})
            except Exception as error:
                self.note({"error": functions.explain_load_error(name, error)})
        limit_memory(memory_mb)

    def grade(self, name: str, attempt: Attempt) -> Verdict:
        try:
            loaded = self._ready(name)
            returned = loaded.verify(attempt) if isinstance(loaded, Verifier) else loaded(attempt)
            if inspect.isawaitable(returned):
                returned = _event_loop().run_until_complete(returned)
        except MemoryError:
            os._exit(1)
        except Exception:
            return Fault(traceback.format_exc())
        return functions.as_verdict(returned, loaded)

    def _ready(self, name: str) -> Function | Verifier:
        if name not in self._started:
            with self.untimed():
                if name not in self._loaded:
                    self._loaded[name] = functions.load(name, self._shipped[name])
                if isinstance(verifier := self._loaded[name], Verifier):
                    _event_loop().run_until_complete(verifier.start())
            self._started.add(name)
        return self._loaded[name]


def main(channel: int, journal: int) -> None:
    for descriptor in (channel, journal):
        os.set_inheritable(descriptor, False)
    jobs = os.fdopen(channel, "rb")
    worker = Worker(journal)
    clock.untimed = worker.untimed
    worker.set_up(*pickle.load(jobs))
    while True:
        os.write(channel, b".")
        name, attempts = pickle.load(jobs)
        worker.note(WORKING)
        for attempt in attempts:
            worker.note(encode(worker.grade(name, attempt)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]), int(sys.argv[2]))

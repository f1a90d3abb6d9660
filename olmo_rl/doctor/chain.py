"""Tries the links in order, each under a time limit, and stops at the first that fails."""

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from olmo_rl.errors import RunError, UsageError
from olmo_rl.run.logs import printable

_FOLLOWER_GRACE_SECONDS = 30.0
"""Other ranks mostly wait for the first, which should be the one to say what hangs."""


@dataclass(frozen=True)
class Link:
    name: str
    attempt: Callable[[], str]
    """Every rank calls it. It returns what it found, or raises."""
    seconds: float = 300.0


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "failed", "not tried"]
    detail: str = ""
    seconds: float = 0.0


def try_links(links: Sequence[Link], close: Callable[[], None]) -> int:
    """Prints each result as it comes, and then all of them as JSON. Returns the exit status.

    A rank that fails says so itself and ends, upon which torchrun ends the others.
    """
    rank = int(os.environ.get("RANK", 0))
    results: list[Result] = []

    def note(result: Result) -> None:
        results.append(result)
        if rank == 0 or result.status == "failed":
            line = f"{result.status:<7}{result.name:<15}{result.seconds:6.1f} s  {result.detail}"
            print(printable(line), file=sys.stderr, flush=True)

    def give_up(link: Link) -> None:
        note(Result(link.name, "failed", f"It hangs: there was no answer in {link.seconds:g} s.", link.seconds))
        _report(links, results, rank)
        os._exit(1)  # The main thread may be inside a driver or a collective. Child processes end with us.

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(close)
        for link in links:
            limit = threading.Timer(link.seconds + (_FOLLOWER_GRACE_SECONDS if rank else 0), give_up, [link])
            limit.start()
            try:
                note(_attempt(link))
            finally:
                limit.cancel()
            if results[-1].status == "failed":
                break
        return _report(links, results, rank)


def _attempt(link: Link) -> Result:
    started = time.monotonic()
    try:
        detail = link.attempt()
        if dist.is_initialized():
            dist.barrier()  # A link holds only once it has on every rank.
    except Exception as error:
        if isinstance(error, UsageError | RunError):
            cause = str(error)
        else:
            traceback.print_exc()
            cause = f"{type(error).__name__}: {error}"
        return Result(link.name, "failed", cause, round(time.monotonic() - started, 1))
    return Result(link.name, "passed", detail, round(time.monotonic() - started, 1))


def _report(links: Sequence[Link], results: list[Result], rank: int) -> int:
    failed = results[-1].name if results[-1].status == "failed" else None
    if rank == 0 or failed:
        everything = results + [Result(link.name, "not tried") for link in links[len(results) :]]
        report = {"first_failure": failed, "rank": rank, "links": [dataclasses.asdict(each) for each in everything]}
        print(json.dumps(report, indent=2), flush=True)
        where = f", on rank {rank}" if "RANK" in os.environ else ""
        verdict = f"The first link that fails is: {failed}{where}." if failed else f"All {len(links)} links hold."
        print(verdict, file=sys.stderr, flush=True)
    return 1 if failed else 0

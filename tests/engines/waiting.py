"""Waiting for things to happen, under a timeout."""

import asyncio
import contextlib
import functools

import psutil

from olmo_rl.types import Completion


def asynchronous(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


async def until(condition, timeout=120):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)


def living(processes):
    """The command lines of those that have not ended."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.cmdline())
    return found


def engine_processes(parent=None):
    """The engines below a process, oldest first."""
    children = (parent or psutil.Process()).children(recursive=True)
    hosts = [child for child in children if any("olmo_rl.engines.remote.host" in line for line in living([child]))]
    return sorted(hosts, key=lambda host: (host.create_time(), host.pid))


def as_tuples(completions):
    """A separate engine returns packed arrays, which `bytes` and `pytest.approx` do not take for tuples."""
    return tuple(Completion(tuple(c.tokens), tuple(c.logprobs), tuple(c.versions), c.finish) for c in completions)

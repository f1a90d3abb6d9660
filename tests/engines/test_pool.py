"""The pool's logic, over scripted engines. Real processes and signals are in remote/test_faults.py."""

import asyncio
import contextlib
import dataclasses
import threading

import pytest
import torch

from olmo_rl.distributed import buckets
from olmo_rl.engines import patience
from olmo_rl.engines.pool import FIRST_START_ATTEMPTS, EnginePool
from olmo_rl.engines.protocol import CacheUse, Request, Sampling
from olmo_rl.errors import RunError, UsageError
from olmo_rl.types import Completion
from tests.engines.waiting import asynchronous, until


class Scripted:
    """Holds every request until told what to do. `stuck` names the calls that never return."""

    def __init__(self):
        self.requests, self.known, self.received, self.stuck = {}, {}, [], set()
        self.paused = self.closed = False
        self.publish_error = None
        self.released = threading.Event()

    async def _maybe_stick(self, call):
        if call in self.stuck and not self.closed:
            await asyncio.Event().wait()

    async def start(self):
        pass

    async def generate(self, request):
        self.requests[request.id] = (request, asyncio.get_running_loop().create_future())
        try:
            return await self.requests[request.id][1]
        finally:
            del self.requests[request.id]

    async def partials(self):
        await self._maybe_stick("partials")
        return self.known

    async def pause(self):
        await self._maybe_stick("pause")
        self.paused = True

    async def resume(self):
        self.paused = False

    async def tokens_generated(self):
        await self._maybe_stick("tokens_generated")
        return 7

    async def cache_use(self):
        return CacheUse(len(self.requests) / 4, 3)

    def publish(self, version, weights):
        for name, _ in weights.tensors():
            if self.publish_error:
                raise self.publish_error
            if "publish" in self.stuck:
                self.released.wait()
            self.received.append((version, name))

    async def close(self):
        self.closed = True
        self.released.set()


class CountedWeights:
    shapes = {f"w{index}": (4,) for index in range(6)}

    def __init__(self, before_each=lambda: None):
        self.threads, self.before_each = [], before_each

    def tensors(self):
        for name, shape in self.shapes.items():
            self.before_each()
            yield name, torch.zeros(shape)
        self.threads.append(threading.current_thread())


def request(name, samples=1):
    return Request(name, (1,), tuple(range(samples)), Sampling(max_tokens=8))


@contextlib.asynccontextmanager
async def running(count, **options):
    """A pool with weights, and every engine that it has made so far."""
    made = []

    def make():
        made.append(Scripted())
        return made[-1]

    pool = EnginePool([make] * count, **options)
    await pool.start()
    try:
        await asyncio.to_thread(pool.publish, 0, CountedWeights())
        yield pool, made
    finally:
        await pool.close()
    assert all(engine.closed for engine in made)


async def submit(pool, made, *requests):
    tasks = [asyncio.create_task(pool.generate(one)) for one in requests]
    await until(lambda: all(any(one.id in engine.requests for engine in made) for one in requests))
    return tasks


@pytest.fixture(autouse=True)
def one_tensor_a_bucket(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 4)


PART = (Completion((5, 6), (-1.0, -2.0), (0, 0)),)
DONE = (Completion((5, 6, 7), (-1.0, -2.0, -3.0), (0, 0, 0), "stop"),)


@asynchronous
async def test_a_group_goes_to_the_engine_with_the_fewest_samples():
    async with running(2) as (pool, made):
        tasks = await submit(pool, made, request("big", 3), request("a"), request("b"), request("c"), request("d"))
        assert [list(engine.requests) for engine in made] == [["big", "d"], ["a", "b", "c"]]
        tasks[0].cancel()
        await until(lambda: "big" not in made[0].requests)
        tasks += await submit(pool, made, request("e"), request("f"))
        assert list(made[0].requests) == ["d", "e", "f"]
    await asyncio.gather(*tasks, return_exceptions=True)


@asynchronous
async def test_a_dead_engines_request_moves_with_its_tokens_and_only_the_new_engine_gets_weights_again():
    async with running(2) as (pool, made):
        (task,) = await submit(pool, made, request("a"))
        made[0].known = {"a": PART}
        await pool.pause()
        assert await pool.tokens_generated() == 14
        made[0].requests["a"][1].set_exception(OSError("gone"))
        await until(lambda: "a" in made[1].requests and pool.needs_weights and made[2].paused)
        assert made[1].requests["a"][0].partial == PART
        made[1].requests["a"][1].set_result(DONE)
        assert await task == DONE

        await asyncio.to_thread(pool.publish, 0, CountedWeights())
        assert (pool.needs_weights, pool.restarts, await pool.tokens_generated()) == (False, 1, 21)
        assert [len(engine.received) for engine in made] == [6, 6, 6]


@asynchronous
async def test_a_refusal_goes_to_the_caller_and_costs_no_restart():
    async with running(1) as (pool, made):
        (task,) = await submit(pool, made, request("a"))
        made[0].requests["a"][1].set_exception(UsageError("too long"))
        with pytest.raises(UsageError, match="too long"):
            await task
        assert pool.restarts == 0 and not made[0].closed


@asynchronous
async def test_past_the_restart_limit_every_call_fails_but_the_weights_are_still_gathered():
    async with running(2, max_restarts=0) as (pool, made):
        tasks = await submit(pool, made, request("a"), request("b"))
        made[0].requests["a"][1].set_exception(OSError("out of memory"))
        for call in [*tasks, pool.generate(request("c"))]:
            with pytest.raises(RunError, match="engine.max_restarts.*out of memory"):
                await call
        weights = CountedWeights()
        with pytest.raises(RunError, match="out of memory"):
            await asyncio.to_thread(pool.publish, 1, weights)
        assert len(weights.threads) == 1


@pytest.mark.parametrize("fault", ["raises", "sticks"])
@asynchronous
async def test_one_pass_on_the_callers_thread_feeds_the_rest_when_an_engine_fails(fault):
    async with running(3, stall_seconds=1) as (pool, made):
        made[1].publish_error = OSError("gone") if fault == "raises" else None
        made[1].stuck = {"publish"}
        weights = CountedWeights()
        caller = await asyncio.to_thread(lambda: (pool.publish(1, weights), threading.current_thread())[1])
        assert weights.threads == [caller]
        assert made[0].received[6:] == made[2].received[6:] == [(1, name) for name in weights.shapes]
        await until(lambda: pool.needs_weights)
        assert made[1].closed and pool.restarts == 1


@pytest.mark.parametrize("call", ["pause", "partials", "tokens_generated"])
@asynchronous
async def test_no_call_waits_for_ever(call):
    async with running(2, stall_seconds=0.2) as (pool, made):
        made[0].stuck = {call}
        await getattr(pool, call)()
        await until(lambda: pool.needs_weights)
        assert [engine.closed for engine in made] == [True, False, False]


@asynchronous
async def test_only_an_engine_that_should_be_drawing_tokens_can_stall():
    async with running(1, stall_seconds=0.2) as (pool, made):
        await asyncio.sleep(0.5)  # Idle.
        await pool.pause()
        (task,) = await submit(pool, made, request("a"))
        await asyncio.sleep(0.5)  # Paused.
        slow = CountedWeights(lambda: threading.Event().wait(0.3))
        publishing = asyncio.create_task(asyncio.to_thread(pool.publish, 1, slow))
        await until(lambda: len(made[0].received) > 6)
        made[0].stuck = {"tokens_generated"}
        await pool.resume()
        await until(lambda: len(made[0].received) > 10)  # Waiting for weights.
        assert not made[0].closed
        await publishing

        made[0].known = {"a": PART}
        await until(lambda: pool.needs_weights)
        assert await pool.partials() == {"a": PART}
    with pytest.raises(RunError, match="closed"):
        await task


@asynchronous
async def test_an_engine_that_answers_but_draws_nothing_is_restarted():
    async with running(1, stall_seconds=0.2, max_restarts=0) as (pool, made):
        with pytest.raises(RunError, match="drew no token"):
            await pool.generate(request("a"))


@asynchronous
async def test_a_refused_start_closes_the_other_engines_and_is_not_tried_again():
    class Broken(Scripted):
        async def start(self):
            raise UsageError("no room")

    good, bad = Scripted(), Broken()
    pool = EnginePool([lambda: good, lambda: bad])
    with pytest.raises(UsageError, match="no room"):
        await pool.start()
    assert good.closed and bad.closed and pool.restarts == 0


@pytest.mark.parametrize(
    ("failures", "max_restarts", "restarts"), [(2, 8, 2), (9, 8, FIRST_START_ATTEMPTS - 1), (2, 1, 1)]
)
@asynchronous
async def test_a_failed_first_start_is_tried_again_within_limits(failures, max_restarts, restarts):
    errors = [RunError("it died\nCUDA out of memory")] * failures

    class Flaky(Scripted):
        async def start(self):
            if errors:
                raise errors.pop()

    pool = EnginePool([Flaky, Scripted], max_restarts=max_restarts)
    with pytest.raises(RunError, match="CUDA out of memory") if failures > restarts else contextlib.nullcontext():
        await pool.start()
    await pool.close()
    assert pool.restarts == restarts


@asynchronous
async def test_a_session_stays_on_its_engine_while_that_lives_and_cache_use_is_over_all():
    async with running(2) as (pool, made):
        turns = [dataclasses.replace(request(f"turn {n}"), session="episode") for n in range(3)]
        tasks = await submit(pool, made, *turns, request("other"))
        assert [len(engine.requests) for engine in made] == [3, 1]
        assert await pool.cache_use() == CacheUse(0.75, 6)
        made[0].requests["turn 0"][1].set_exception(OSError("gone"))
        await until(lambda: len(made[1].requests) == 4)
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize("call", ["pause", "partials", "publish"])
@asynchronous
async def test_a_stop_signal_cuts_short_a_wait_for_frozen_engines(call, monkeypatch):
    monkeypatch.setattr(patience, "HURRIED_SECONDS", 0.1)
    async with running(3, stall_seconds=3600) as (pool, made):
        signalled = threading.Event()
        pool.hurry_when(signalled.is_set)
        made[0].stuck = made[1].stuck = {call}
        work = asyncio.to_thread(pool.publish, 1, CountedWeights()) if call == "publish" else getattr(pool, call)()
        waiting = asyncio.create_task(work)
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        signalled.set()
        await asyncio.wait_for(waiting, 60)
        await until(lambda: made[0].closed and made[1].closed)
        assert not made[2].closed

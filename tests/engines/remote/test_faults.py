"""Real engines in real processes, killed and frozen with real signals."""

import asyncio
import contextlib
import dataclasses

import pytest

from olmo_rl.distributed import buckets
from olmo_rl.distributed.transport import GlooSender
from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import RunError
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.weights import FolderWeights
from tests.engines import vllm_on_cpu
from tests.engines.waiting import asynchronous, engine_processes, living, until

LONG = Request("long", (1, 2, 3), (0, 1), Sampling(max_tokens=2000))
SHORT = Request("short", (4, 5), (0,), Sampling(max_tokens=4))


class Interrupted(FolderWeights):
    """Does something halfway through the pass."""

    def __init__(self, action=lambda: None):
        super().__init__(model_folder("tiny"))
        self.action, self.ended = action, False

    def tensors(self):
        for index, pair in enumerate(super().tensors()):
            if index == len(self.shapes) // 2:
                self.action()
            yield pair
        self.ended = True


@contextlib.asynccontextmanager
async def running(**settings):
    """A pool with weights, and its engines' processes."""
    others = engine_processes()
    pool = EngineConfig(**settings).build(load_hf_config("tiny"), model_folder("tiny"), max_length=2048)
    await pool.start()
    try:
        await asyncio.to_thread(pool.publish, 0, Interrupted())
        yield pool, lambda: [process for process in engine_processes() if process not in others]
    finally:
        await pool.close()
    assert engine_processes() == others


async def paused_under_way(pool):
    """Starts the long request, and returns its task and its tokens once it has some."""
    task = asyncio.create_task(pool.generate(LONG))
    while not (parts := (await pool.partials()).get("long")) or not all(part.tokens for part in parts):
        await asyncio.sleep(0.01)
    await pool.pause()
    return task, (await pool.partials())["long"]


def continues(completions, parts):
    return all(
        done.tokens[: len(part.tokens)] == part.tokens and done.logprobs[: len(part.tokens)] == part.logprobs
        for done, part in zip(completions, parts, strict=True)
    )


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1)


@asynchronous
async def test_a_request_outlives_a_killed_and_then_a_frozen_engine():
    async with running(count=2, stall_seconds=4, max_restarts=2) as (pool, processes):
        task, parts = await paused_under_way(pool)
        first = processes()
        busy, other = first

        weights = Interrupted(busy.kill)
        await asyncio.to_thread(pool.publish, 1, weights)
        assert weights.ended and await pool.partials() == {"long": parts}
        await until(lambda: pool.needs_weights)

        weights = Interrupted(other.suspend)
        await asyncio.to_thread(pool.publish, 2, weights)
        assert weights.ended and await pool.partials() == {"long": parts}
        await pool.resume()
        completions = await task
        assert continues(completions, parts) and pool.restarts == 2 and not living(first)
        for done, part in zip(completions, parts, strict=True):
            assert done.versions == part.versions + (2,) * (2000 - len(part.tokens))


@asynchronous
async def test_frozen_engines_block_no_call_and_their_tokens_can_still_be_saved():
    async with running(count=2, stall_seconds=3, max_restarts=2) as (pool, processes):
        task = asyncio.create_task(pool.generate(dataclasses.replace(LONG, seeds=tuple(range(64)))))
        # Nobody asks for the tokens: the proxy follows them by itself.
        await asyncio.sleep(2.5)
        for process in processes():
            process.suspend()
        _, saved, _ = await asyncio.gather(pool.pause(), pool.partials(), pool.tokens_generated())
        assert saved["long"][0].tokens
        await until(lambda: pool.restarts == 2)
    with pytest.raises(RunError, match="closed"):
        await task


@asynchronous
async def test_checksums_catch_a_changed_value_in_transit(monkeypatch):
    async with running(count=2, relay=False, verify_weights=True, max_restarts=0) as (pool, processes):
        send = GlooSender.send
        monkeypatch.setattr(GlooSender, "send", lambda self, bucket: send(self, [(n, t + 1) for n, t in bucket]))
        with pytest.raises(RunError, match="received other values than were sent for model"):
            await asyncio.to_thread(pool.publish, 1, Interrupted())
            await pool.generate(SHORT)


@pytest.mark.parametrize("signal", ["kill", pytest.param("suspend", marks=pytest.mark.full)])
@asynchronous
async def test_vllm_restarts_when_only_its_core_process_fails(signal, monkeypatch):
    for name, value in vllm_on_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    async with running(**vllm_on_cpu.SETTINGS, stall_seconds=10) as (pool, processes):
        task, parts = await paused_under_way(pool)
        (core,) = [child for child in processes()[0].children() if "EngineCor" in child.name()]
        getattr(core, signal)()
        await pool.resume()
        await until(lambda: pool.needs_weights)
        await asyncio.to_thread(pool.publish, 1, Interrupted())
        assert (await pool.generate(SHORT))[0].versions == (1,) * 4
        later = (await pool.partials())["long"]
        assert continues(later, parts) and later[0].versions[-1] == 1 and not living([core])
        task.cancel()

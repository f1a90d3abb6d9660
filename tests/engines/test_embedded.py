"""The contract, and what only the embedded engine promises."""

import asyncio
import contextlib
import math
import platform
import random
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from transformers import AutoConfig

from olmo_rl.engines.embedded import decoder, kernels, scheduler
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.embedded.model import Model
from olmo_rl.engines.protocol import CacheUse
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.types import Completion
from tests.engines.contract import (
    MAX_LENGTH,
    MODEL,
    PROMPT,
    EngineContract,
    Policy,
    ask,
    constant_policy,
    pause_after,
    publish,
    submit,
)
from tests.engines.waiting import asynchronous, until


class TestTorchEngine(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        return TorchEngine(load_hf_config(MODEL), model_folder(MODEL), max_sequences=16, max_length=MAX_LENGTH)


@contextlib.asynccontextmanager
async def serving(policy, **options):
    engine = TorchEngine(policy.model.config, model_folder(MODEL), **{"max_length": MAX_LENGTH, **options})
    await engine.start()
    try:
        await asyncio.to_thread(engine.publish, 0, policy)
        yield engine
    finally:
        await engine.close()


async def wave(engine, requests):
    await engine.pause()
    tasks = [await submit(engine, request) for request in requests]
    await engine.resume()
    return await asyncio.gather(*tasks)


@pytest.fixture
def policy():
    return Policy(load_hf_config(MODEL))


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each forward pass computes."""
    sizes, logits = [], Model.logits

    def counted(self, tokens, *rest):
        sizes.append(len(tokens))
        return logits(self, tokens, *rest)

    monkeypatch.setattr(Model, "logits", counted)
    return sizes


def variant(name, **changes):
    return AutoConfig.for_model(**(load_hf_config(name).to_dict() | changes))


SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", **SCALED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
ARCHITECTURES = {
    "llama": ("tiny-llama", {}),
    "llama3-tied": ("tiny-llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": ("tiny-llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-wide-heads": (
        "tiny-llama",
        {
            "hidden_size": 192,
            "head_dim": 64,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "intermediate_size": 100,
        },
    ),
    "qwen2": ("tiny-qwen2", {}),
    "qwen3-untied-yarn": ("tiny-qwen3", {"rope_parameters": YARN, "tie_word_embeddings": False}),
    "olmo2": ("tiny-olmo2", {}),
    "olmo2-grouped": ("tiny-olmo2", {"num_key_value_heads": 1}),
    "olmo3": ("tiny-olmo3", {}),
    "olmo3-yarn": (
        "tiny-olmo3",
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    ),
}


async def matches_transformers(architecture, tolerance, **options):
    name, changes = ARCHITECTURES[architecture]
    policy = Policy(variant(name, **changes))
    requests = [
        ask(PROMPT * 4, 6, max_tokens=20, temperature=0.7),
        ask(PROMPT * 3 + PROMPT[::-1], 6, seed=6, max_tokens=6),
        ask(PROMPT[:40] + PROMPT, 2),
        ask(PROMPT[5:30], 20, max_tokens=3),
        ask((7,), max_tokens=20, temperature=0.0),
    ]
    async with serving(policy, **options) as engine:
        for request, completions in zip(requests, await wave(engine, requests), strict=True):
            policy.assert_drew(request, completions, tolerance)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@asynchronous
async def test_each_architecture_matches_transformers(architecture):
    await matches_transformers(architecture, 1e-4)


@pytest.mark.parametrize("architecture", ["qwen3-untied-yarn", "olmo3"])
@asynchronous
async def test_bfloat16(architecture):
    await matches_transformers(architecture, 0.15, dtype=torch.bfloat16)


@pytest.fixture
def compiled_steps(monkeypatch):
    """Has even a tiny model decode by compiled kernels, and lists the rows of each such step."""
    if kernels.load_kernels() is None:
        assert not (sys.platform == "linux" and shutil.which("gcc")), "gcc is here, but the kernels did not build"
        pytest.skip("needs gcc")
    steps, logits = [], decoder.CompiledDecoder.logits

    def counted(self, tokens, *rest):
        steps.append(len(tokens))
        return logits(self, tokens, *rest)

    monkeypatch.setattr(decoder, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(decoder.CompiledDecoder, "logits", counted)
    return steps


@pytest.mark.parametrize(
    "architecture", ["llama-biases", "llama-wide-heads", "qwen3-untied-yarn", "olmo2-grouped", "olmo3-yarn"]
)
@asynchronous
async def test_compiled_decoding_matches_transformers(architecture, compiled_steps):
    await matches_transformers(architecture, 1e-4)
    assert len(compiled_steps) > 10


@pytest.mark.parametrize(
    "target", ["native", *(pytest.param(t, marks=pytest.mark.full) for t in ("haswell", "x86-64"))]
)
@asynchronous
async def test_compiled_decoding_gives_the_same_bits_whatever_the_threads_and_reads_no_unwritten_cache(
    target, policy, compiled_steps, monkeypatch
):
    if target != "native" and platform.machine() != "x86_64":
        pytest.skip("needs x86")
    monkeypatch.setattr(kernels, "TARGET", [f"-march={target}"])
    monkeypatch.setattr(decoder, "load_kernels", kernels.load_kernels.__wrapped__)
    # Samples end one by one, so every size of tile is used.
    requests = [ask((row,), seed=row, max_tokens=1 + row // 2) for row in range(84)]
    results, usual_threads = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            async with serving(policy, threads=threads) as engine:
                cache = engine._scheduler.cache
                cache.keys.fill_(math.nan), cache.values.fill_(math.nan)
                results.append(await wave(engine, requests))
    finally:
        torch.set_num_threads(usual_threads)
    assert results[0] == results[1] and set(compiled_steps) == set(range(2, 85, 2))
    for request, completions in zip(requests[::9], results[0][::9], strict=True):
        policy.assert_drew(request, completions)


@asynchronous
async def test_with_no_compiler_it_decodes_with_torch(policy, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(decoder, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(decoder, "load_kernels", kernels.load_kernels.__wrapped__)
    async with serving(policy) as engine:
        policy.assert_drew(request := ask(), await engine.generate(request))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.25)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@asynchronous
async def test_cuda(architecture, dtype, tolerance):
    await matches_transformers(architecture, tolerance, dtype=dtype, device="cuda")


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
@asynchronous
async def test_a_tied_head_follows_the_embedding_and_an_untied_one_its_own_updates(name):
    policy, request = Policy(load_hf_config(name)), ask(samples=2)
    async with serving(policy) as engine:
        await publish(engine, FolderWeights(model_folder(name)))
        await engine.generate(request)
        policy.model.get_output_embeddings().weight.mul_(1.5)
        await publish(engine, policy)
        policy.assert_drew(request, await engine.generate(request))


@asynchronous
async def test_a_group_has_one_prefill_and_prompts_share_their_common_beginning(policy, passes):
    requests = [ask(PROMPT + (100 + index,) * 5, 8, max_tokens=1) for index in range(4)]
    requests[0] = ask(requests[0].prompt, 8, max_tokens=2, temperature=0.0)
    async with serving(policy) as engine:
        for request, completions in zip(requests, await wave(engine, requests), strict=True):
            policy.assert_drew(request, completions)
    # The greedy samples stay alike, so their second token is computed once too.
    assert passes == [75, 1 + 3 * 5]


@asynchronous
async def test_finished_samples_leave_at_once_and_waiting_ones_join(policy, passes):
    requests = [ask((index,), max_tokens=length) for index, length in enumerate([6, 2, 3])]
    async with serving(policy, max_sequences=2) as engine:
        await wave(engine, requests)
    assert passes == [2, 2, 2, 2, 2, 1]


@asynchronous
async def test_a_wave_is_bit_identical_whatever_was_served_before(policy):
    requests = [
        ask(PROMPT[: 20 + 10 * i], 6, seed=6 * i, max_tokens=30, stop_tokens=tuple(range(20))) for i in range(5)
    ]
    async with serving(policy, max_sequences=16) as engine:
        expected = await wave(engine, requests)
    async with serving(Policy(policy.model.config, seed=1), max_sequences=16) as engine:
        await wave(engine, [ask(PROMPT * 3, 20, urgent=True, top_p=0.5, stop_strings=("a",)), *requests[::-1]])
        aborted = ask(PROMPT, 3, max_tokens=900)
        task = await submit(engine, aborted)
        await pause_after(engine, aborted, 2)
        task.cancel()
        await asyncio.to_thread(engine.publish, 0, policy)
        assert await wave(engine, requests) == expected
        assert await wave(engine, requests) == expected


@asynchronous
async def test_a_continued_sample_draws_what_it_would_have_drawn(policy):
    async with serving(policy) as engine:
        whole = await engine.generate(ask(samples=3, max_tokens=20))
        cut = [Completion(c.tokens[:n], c.logprobs[:n], c.versions[:n]) for c, n in zip(whole, (0, 1, 13), strict=True)]
        continued = await engine.generate(ask(samples=3, max_tokens=20, partial=tuple(cut)))
    assert [completion.tokens for completion in continued] == [completion.tokens for completion in whole]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))])
@asynchronous
async def test_any_mix_of_requests_in_a_small_cache_gives_the_results_of_a_large_one(seed, monkeypatch):
    rng = random.Random(seed)
    policy = Policy(load_hf_config(rng.choice(["tiny", "tiny-olmo3"])))
    requests = [
        ask(
            PROMPT[: rng.randint(0, 70)] + tuple(rng.choices(range(3), k=rng.randint(1, 20))),
            rng.randint(1, 7),
            seed=rng.getrandbits(60),
            max_tokens=rng.randint(1, 38),
            temperature=rng.choice([0.0, 0.2, 1.0]),
            stop_tokens=tuple(rng.sample(range(260), rng.randint(0, 9))),
            urgent=rng.random() < 0.3,
        )
        for _ in range(8)
    ]
    async with serving(policy) as engine:
        expected = await wave(engine, requests)
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", rng.choice([7, 40, 1024]))
    async with serving(policy, max_sequences=rng.randint(3, 12), cache_tokens=rng.choice([128, 160, 256])) as engine:
        cache = engine._scheduler.cache
        cache.keys.fill_(math.nan), cache.values.fill_(math.nan)
        tasks = []
        for request in requests:
            tasks.append(await submit(engine, request))
            await engine.tokens_generated()
        results = await asyncio.gather(*tasks)
        assert await engine.tokens_generated() == sum(len(c.tokens) for group in results for c in group)
        assert not cache.users.any()
    for request, completions, plain in zip(requests, results, expected, strict=True):
        policy.assert_drew(request, completions)
        assert [(c.tokens, c.finish) for c in completions] == [(c.tokens, c.finish) for c in plain]


@pytest.mark.parametrize(("pages", "expected"), [(16, CacheUse(8 / 16, 0)), (6, CacheUse(1.0, 1))])
@asynchronous
async def test_cache_use_is_reported_once(policy, pages, expected):
    """Two samples grow to four pages each."""
    async with serving(policy, cache_tokens=16 * pages) as engine:
        await wave(engine, [ask((token,), max_tokens=60) for token in (1, 2)])
        assert await engine.cache_use() == expected
        assert await engine.cache_use() == CacheUse(0.0, 0)


@asynchronous
async def test_an_error_in_a_step_fails_every_call_and_keeps_the_tokens(policy, monkeypatch):
    async with serving(policy, max_sequences=1) as engine:
        requests = [ask(max_tokens=900), ask()]
        tasks = [await submit(engine, request) for request in requests]
        before = await pause_after(engine, requests[0], 2)
        monkeypatch.setattr(Model, "logits", lambda *_: 1 / 0)
        await engine.resume()
        for call in [*tasks, engine.generate(ask()), engine.pause(), publish(engine, policy)]:
            with pytest.raises(RunError, match="ZeroDivisionError"):
                await call
        assert await engine.partials() == {requests[0].id: before, requests[1].id: (Completion(),)}


@asynchronous
async def test_an_update_that_ends_early_stops_the_engine(policy):
    async with serving(policy) as engine:
        del policy.parameters["model.norm.weight"]
        with pytest.raises(RunError, match="model.norm.weight is missing"):
            await publish(engine, policy)
        with pytest.raises(RunError, match="model.norm.weight is missing"):
            await engine.generate(ask())


@asynchronous
async def test_closing_fails_open_requests_and_ends_the_thread(policy):
    async with serving(policy) as engine:
        task = await submit(engine, ask(max_tokens=900))
    with pytest.raises(RunError, match="closed"):
        await task
    assert "olmo-rl-engine" not in {thread.name for thread in threading.enumerate()}


@asynchronous
async def test_the_event_loop_runs_during_a_step(policy, monkeypatch):
    entered, released, logits = threading.Event(), threading.Event(), Model.logits
    monkeypatch.setattr(Model, "logits", lambda *args: (entered.set(), released.wait(30)) and logits(*args))
    async with serving(policy) as engine:
        task = asyncio.create_task(engine.generate(ask()))
        await asyncio.to_thread(entered.wait, 30)
        pausing = asyncio.create_task(engine.pause())
        await asyncio.sleep(0.01)
        assert not pausing.done()
        released.set()
        await pausing
        assert await engine.tokens_generated() == 1
        task.cancel()


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
@asynchronous
async def test_an_idle_engine_keeps_no_openmp_workers_and_its_results_stay_the_same(policy, monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "1")  # Too late for OpenMP, but no workers are added on a busy machine.
    requests, threads = [ask(PROMPT * 4, 8)], torch.get_num_threads()
    try:
        async with serving(policy, threads=2) as engine:
            idle = {thread.id for thread in psutil.Process().threads()}
            assert await wave(engine, requests) == await wave(engine, requests)
            await until(lambda: {thread.id for thread in psutil.Process().threads()} <= idle, timeout=30)
    finally:
        torch.set_num_threads(threads)


@asynchronous
async def test_weights_that_are_not_finite_give_nan_logprobs_and_valid_tokens():
    policy = constant_policy(load_hf_config(MODEL), {5: 1})
    async with serving(policy) as engine:
        policy.parameters["model.norm.weight"][0] = math.nan
        await publish(engine, policy)
        for completions in await wave(engine, [ask(), ask(top_p=0.5), ask(temperature=0.0)]):
            assert all(0 <= token < 260 for token in completions[0].tokens)
            assert all(map(math.isnan, completions[0].logprobs))


@asynchronous
async def test_what_cannot_run_is_refused_by_name(policy):
    dynamic = variant("tiny-llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    with pytest.raises(UsageError, match="'dynamic'.*Supported: default"):
        await TorchEngine(dynamic, model_folder(MODEL)).start()
    with pytest.raises(UsageError, match="max_sequences is 0"):
        TorchEngine(dynamic, model_folder(MODEL), max_sequences=0)
    async with serving(policy, cache_tokens=64) as engine:
        with pytest.raises(UsageError, match="limit of 64 tokens"):
            await engine.generate(ask())
        await engine.pause()
        request = ask((1,))
        task = await submit(engine, request)
        with pytest.raises(UsageError, match="already running"):
            await engine.generate(request)
        task.cancel()


@pytest.mark.full
def test_flushing_denormals_leaves_the_limits_of_numpy_alone():
    program = """
import numpy, olmo_rl
learner = olmo_rl.LearnerConfig().build(olmo_rl.ModelConfig("tiny"))
olmo_rl.Sampler(learner).sample([[1, 2]], max_tokens=2)
assert numpy.finfo("float32").smallest_subnormal > 0
"""
    subprocess.run([sys.executable, "-W", "error:The value of the smallest subnormal", "-c", program], check=True)

"""What the contract suite leaves out: other architectures, tensor parallelism, sleeping, and the GPU transports."""

import asyncio
import dataclasses
import importlib.util
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_rl.distributed import buckets
from olmo_rl.engines import layout
from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import load_hf_config, model_folder
from tests.engines import vllm_on_cpu
from tests.engines.waiting import as_tuples, asynchronous
from tests.learner.helpers import as_stored

PROMPT = tuple(range(3, 73))


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in vllm_on_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def random_model(name, seed):
    """With norms and biases that are not 1 and 0, so that one left behind shows."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(load_hf_config(name), dtype=torch.float32).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def weights_of(model, device):
    tensors = {name: parameter.to(device) for name, parameter in as_stored(dict(model.named_parameters())).items()}
    return SimpleNamespace(
        shapes={n: tuple(t.shape) for n, t in tensors.items()}, tensors=lambda: iter(tensors.items())
    )


def reference_logprobs(model, tokens):
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / 0.7).log_softmax(-1)[range(len(tokens)), tokens].tolist()


async def follows_two_versions(name, settings, *, device="cpu", tolerance=1e-4, recomputes=False):
    """An update reaches a paused request and a new one, as transformers says that it should."""
    pool = EngineConfig(**settings, verify_weights=True, max_restarts=0, max_sequences=8).build(
        load_hf_config(name), model_folder(name), max_length=1024
    )
    old, new = random_model(name, 0), random_model(name, 1)
    await pool.start()
    try:
        await asyncio.to_thread(pool.publish, 0, weights_of(old, device))
        spanning = asyncio.create_task(pool.generate(Request("a", PROMPT, (0,), Sampling(300, temperature=0.7))))
        while not spanning.done() and not (await pool.partials()).get("a", [SimpleNamespace(tokens=())])[0].tokens:
            pass
        await pool.pause()
        await asyncio.to_thread(pool.publish, 1, weights_of(new, device))
        await pool.resume()
        (both,), (later,) = (
            await spanning,
            await pool.generate(Request("b", PROMPT, (1,), Sampling(8, temperature=0.7))),
        )
        use = await pool.cache_use()
        assert 0 < use.peak < 1 and use.preemptions == 0  # Going to sleep does not count.
        # More prompt tokens than one step takes.
        crowd = [Request(f"c{token}", (token,) * 900, (0,), Sampling(1)) for token in range(8)]
        assert all(len(one.tokens) == 1 for (one,) in await asyncio.gather(*map(pool.generate, crowd)))
    finally:
        await pool.close()
    both, later = as_tuples([both, later])
    turn = both.versions.index(1)
    assert turn > 0 and both.versions == (0,) * turn + (1,) * (300 - turn)
    assert both.logprobs[:turn] == pytest.approx(reference_logprobs(old, both.tokens)[:turn], abs=tolerance)
    assert later.logprobs == pytest.approx(reference_logprobs(new, later.tokens), abs=tolerance)
    # Only a cache that was computed again gives the new weights' own log-probs.
    fresh = pytest.approx(reference_logprobs(new, both.tokens)[turn:], abs=tolerance)
    assert (both.logprobs[turn:] == fresh) is recomputes


@pytest.mark.parametrize(
    "name",
    [
        "tiny-olmo3",
        *(
            pytest.param(f"tiny-{n}", marks=pytest.mark.full)
            for n in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "gemma3", "moe", "olmoe")
        ),
    ],
)
@asynchronous
async def test_each_architecture_takes_weights_one_tensor_at_a_time(name, on_cpu, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1)
    await follows_two_versions(name, vllm_on_cpu.SETTINGS)


@asynchronous
async def test_a_sleeping_engine_takes_weights_and_computes_its_kept_requests_again(on_cpu, monkeypatch, tmp_path):
    """On a CPU, vLLM's scheduler and executor go to sleep as on a GPU, though no memory is freed."""
    spec = layout.EngineSpec
    monkeypatch.setattr(layout, "EngineSpec", lambda **fields: dataclasses.replace(spec(**fields), sleeps=True))
    monkeypatch.setenv("SLEEP_LOG", str(tmp_path / "log"))
    await follows_two_versions("tiny", vllm_on_cpu.SETTINGS, recomputes=True)
    # Still paused after the update, it gives the learner the room of its weights again.
    assert (tmp_path / "log").read_text().splitlines() == ["sleep", "wake weights", "sleep", "wake kv_cache weights"]


@pytest.mark.full
@asynchronous
async def test_tensor_parallel_workers_each_receive_the_weights(on_cpu):
    await follows_two_versions("tiny", {**vllm_on_cpu.SETTINGS, "tensor_parallel": 2})


@pytest.mark.full
@asynchronous
async def test_an_unknown_argument_is_named(on_cpu):
    config = EngineConfig(kind="vllm", vllm_args={"enforce_eagre": True})
    with pytest.raises(UsageError, match="Did you mean 'enforce_eager'"):
        await config.build(load_hf_config("tiny"), model_folder("tiny"), max_length=64).start()


@pytest.mark.full
@asynchronous
async def test_a_failed_start_quotes_its_cause(on_cpu):
    """vLLM's own error says only "see root cause above"."""
    arguments = {**vllm_on_cpu.VLLM_ARGS, "kv_cache_memory_bytes": 1024}
    config = EngineConfig(**{**vllm_on_cpu.SETTINGS, "vllm_args": arguments}, max_restarts=0)
    with pytest.raises(RunError, match=r"(?s)Its output ended with:.*No available memory for the cache"):
        await config.build(load_hf_config("tiny"), model_folder("tiny"), max_length=1024).start()


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        pytest.param(1, {"take_turns": True}, id="ipc"),
        pytest.param(2, {}, id="nccl"),
        pytest.param(2, {"ray": True}, id="nccl-ray"),
        pytest.param(3, {"ray": True, "tensor_parallel": 2}, id="nccl-ray-tp2"),
    ],
)
@asynchronous
async def test_on_gpus(gpus, settings):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    settings = {"kind": "vllm", "precision": "bfloat16", "gpu_memory": 0.2, **settings}
    await follows_two_versions("tiny", settings, device="cuda", tolerance=0.15, recomputes=gpus == 1)


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@asynchronous
async def test_vllm_reports_the_experts_that_transformers_chooses():
    pytest.importorskip("vllm")
    hf_config, model = ModelConfig("tiny-moe", routing_replay=True).engine_config(), random_model("tiny-moe", 0)
    config = EngineConfig(kind="vllm", precision="bfloat16", gpu_memory=0.2, take_turns=True)
    pool = config.build(hf_config, model_folder("tiny-moe"), max_length=256)
    await pool.start()
    try:
        await asyncio.to_thread(pool.publish, 0, weights_of(model, "cuda"))
        await pool.resume()
        (completion,) = await pool.generate(Request("a", PROMPT, (0,), Sampling(100)))
    finally:
        await pool.close()
    logits = model(torch.tensor([PROMPT + tuple(completion.tokens)]), output_router_logits=True).router_logits
    expected = torch.stack(logits, 1)[len(PROMPT) - 1 : -1].topk(2).indices.sort().values
    found = torch.tensor([list(route) for route in completion.routes]).view(100, 2, 2).sort().values
    assert (found == expected).all(-1).float().mean() > 0.8  # Rounding changes a few; a shift by one, most.

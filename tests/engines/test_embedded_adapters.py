"""Requests with adapters of their own, against transformers with each adapter merged in by hand."""

import asyncio
import dataclasses

import pytest
import torch

from olmo_rl.engines.embedded import decoder, kernels
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.embedded.scheduler import Scheduler
from olmo_rl.errors import UsageError
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.peft_folder import write_adapter
from tests.engines.contract import MODEL, Policy, ask, publish
from tests.engines.waiting import asynchronous


def adapted(folder, rank, layers, fill=None):
    """Writes a random adapter, and returns the model that it makes of `Policy`."""
    policy, generator, factors = Policy(load_hf_config(MODEL)), torch.Generator().manual_seed(rank), {}
    for name, layer in policy.model.named_modules():
        if name.endswith(layers):
            down = 0.1 * torch.randn(rank, layer.in_features, generator=generator)
            up = 0.1 * torch.randn(layer.out_features, rank, generator=generator)
            factors |= {f"{name}.lora_a": down, f"{name}.lora_b": up if fill is None else up.fill_(fill)}
            layer.weight = torch.nn.Parameter(layer.weight + 4 / rank * up @ down, requires_grad=False)
    folder.mkdir()
    write_adapter(folder, factors, LoraConfig(rank, alpha=4), {})
    return policy


@pytest.mark.parametrize("compiled", [False, True])
@asynchronous
async def test_adapters_share_steps_and_keep_to_their_own_rows(tmp_path, monkeypatch, compiled):
    if compiled and kernels.load_kernels() is None:
        pytest.skip("needs gcc")
    monkeypatch.setattr(decoder, "LEAST_WEIGHTS", 0 if compiled else 10**12)
    steps, step = [], Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda self: (steps.append(1), step(self)))
    base = Policy(load_hf_config(MODEL))
    references = {
        None: base,
        "all": adapted(tmp_path / "all", 3, ("_proj", "lm_head")),
        "some": adapted(tmp_path / "some", 16, ("k_proj", "up_proj")),
        "broken": adapted(tmp_path / "broken", 8, ("_proj",), fill=torch.nan),
    }
    requests = {}
    for name in references:
        requests[name] = dataclasses.replace(ask(samples=7, max_tokens=12), adapter=name and str(tmp_path / name))
    engine = TorchEngine(load_hf_config(MODEL), model_folder(MODEL), max_length=256)
    await engine.start()
    try:
        await publish(engine, base)
        await engine.pause()
        tasks = {name: asyncio.create_task(engine.generate(request)) for name, request in requests.items()}
        while len(await engine.partials()) < len(tasks):
            await asyncio.sleep(0.01)
        await engine.resume()
        await asyncio.wait(tasks.values())
        assert len(steps) == 12
        for name in (None, "all", "some"):
            references[name].assert_drew(requests[name], tasks[name].result())
        with pytest.raises(UsageError, match="missing or damaged"):
            await engine.generate(dataclasses.replace(ask(), adapter=str(tmp_path / "absent")))
    finally:
        await engine.close()

import asyncio

import pytest
import torch

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.hub import model_folder
from olmo_rl.types import Datum
from tests.engines import vllm_on_cpu
from tests.engines.contract import PROMPT, ask, pause_after, publish, submit
from tests.engines.waiting import asynchronous
from tests.learner.helpers import make_learner, train


@pytest.mark.parametrize("settings", [{}, vllm_on_cpu.SETTINGS], ids=["torch", "vllm"])
def test_an_engine_takes_adapters_on_a_tied_model_in_flight(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in vllm_on_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    learner = train(make_learner("tiny", LoraConfig(4)))
    config = EngineConfig(**{"precision": "float32", **settings}, max_sequences=4, max_restarts=0)
    engine = config.build(learner.model_config.engine_config(), model_folder("tiny"), max_length=512)

    def assert_on_policy(completion):
        tokens = [*PROMPT, *completion.tokens]
        [logprobs] = learner.forward([Datum(tokens[:-1], {"target_tokens": tokens[1:]})], temperature=0.7)
        assert completion.logprobs == pytest.approx(logprobs[len(PROMPT) - 1 :].tolist(), abs=1e-4)

    async def scenario():
        await engine.start()
        try:
            old = await publish(engine, learner.weights())
            request = ask(max_tokens=200, temperature=0.7)
            running = await submit(engine, request)
            [partial] = await pause_after(engine, request, 2)
            assert_on_policy(partial)
            new = await publish(engine, train(learner, first=2).weights())
            await engine.resume()
            [fresh] = await engine.generate(ask(temperature=0.7))
            assert_on_policy(fresh)
            assert set((await running)[0].versions) == {old, new}
        finally:
            await engine.close()

    asyncio.run(scenario())


@pytest.mark.parametrize("name", ["tiny", "tiny-olmo3"])
@asynchronous
async def test_an_unmerged_adapter_gives_the_learners_logprobs_and_a_merged_update_replaces_it(name):
    learner = train(make_learner(name, LoraConfig(4, alpha=8)))
    engine = TorchEngine(learner.model_config.engine_config(), model_folder(name), max_length=128)
    await engine.start()
    try:
        for weights in (learner.weights().unmerged(), learner.weights()):
            await publish(engine, weights)
            for completion in await engine.generate(ask(samples=3)):
                tokens = [*PROMPT, *completion.tokens]
                [logprobs] = learner.forward([Datum(tokens[:-1], {"target_tokens": tokens[1:]})])
                assert completion.logprobs == pytest.approx(logprobs[len(PROMPT) - 1 :].tolist(), abs=1e-4)
    finally:
        await engine.close()


@asynchronous
async def test_in_bfloat16_an_engine_keeps_an_adapter_that_merging_would_round_away(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    learner = make_learner("tiny", LoraConfig(4))
    with torch.no_grad():
        for name, parameter in learner.policy.parameters.items():
            if name.endswith("lora_b"):
                parameter.fill_(1e-6)
    pool = EngineConfig(precision="bfloat16").build(
        learner.model_config.engine_config(), model_folder("tiny"), max_length=128
    )
    await pool.start()
    try:
        await publish(pool, learner.weights())
        held = pool._members[0].engine._scheduler.model.tensors
        ups = [tensor for name, tensor in held.items() if name.endswith("lora_b")]
        assert len(ups) == 7 * learner.policy.hf_config.num_hidden_layers + 1
        assert all((up == torch.tensor(8e-6).bfloat16()).all() for up in ups)  # Scaled by alpha / rank.
        [completion] = await pool.generate(ask())
        tokens = [*PROMPT, *completion.tokens]
        [logprobs] = learner.forward([Datum(tokens[:-1], {"target_tokens": tokens[1:]})])
        assert completion.logprobs == pytest.approx(logprobs[len(PROMPT) - 1 :].tolist(), abs=0.1)
    finally:
        await pool.close()

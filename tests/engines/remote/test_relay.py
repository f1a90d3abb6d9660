"""Weights passed along real engines, over real gloo links."""

import asyncio

import psutil
import pytest
import torch

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.remote.chain import Chain
from olmo_rl.engines.updates import parcels
from olmo_rl.engines.updates.station import Station
from olmo_rl.nn.hub import load_hf_config, model_folder
from scripts.bench.traffic import bytes_sent
from tests.engines import vllm_on_cpu
from tests.engines.contract import Policy, ask, publish
from tests.engines.waiting import as_tuples, asynchronous, until


class Learner(Policy):
    def __init__(self, name="tiny"):
        super().__init__(load_hf_config(name))
        self.size = sum(parameter.nbytes for parameter in self.parameters.values())
        self.generator = torch.Generator().manual_seed(0)

    def step(self, share=0.02):
        for parameter in self.parameters.values():
            parameter[torch.rand(parameter.shape, generator=self.generator) < share] *= -1
        return self

    async def copies_sent(self, pool):
        before = bytes_sent()
        self.version = await publish(pool, self)
        return (bytes_sent() - before) / self.size

    async def assert_sampled_by(self, pool, engines):
        """Requests that are made together go to different engines."""
        requests = [ask() for _ in range(engines)]
        for request, completions in zip(requests, await asyncio.gather(*map(pool.generate, requests)), strict=True):
            self.assert_drew(request, as_tuples(completions))
            assert set(completions[0].versions) == {self.version}


def build(name="tiny", **settings):
    config = EngineConfig(**{"precision": "float32", **settings}, max_sequences=4)
    return config.build(load_hf_config(name), model_folder(name), max_length=128)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def before_parcel(monkeypatch, number, action):
    """Calls `action` with the engines and the parcel, just before that parcel of the next update is sent."""
    send, count = Chain._send, 0

    async def interrupted(self, parcel, engines):
        nonlocal count
        count += 1
        if count == number:
            action(engines, parcel)
        await send(self, parcel, engines)

    monkeypatch.setattr(Chain, "_send", interrupted)


@pytest.mark.skipif(not psutil.LINUX, reason="counts bytes by Linux's TCP_INFO")
@asynchronous
async def test_the_learner_sends_once_whoever_dies_and_a_wrong_value_ends_the_relay(monkeypatch, caplog):
    pool, learner = build(count=3), Learner()
    await pool.start()
    try:
        assert 1 < await learner.copies_sent(pool) < 1.1
        assert 0.02 < await learner.step().copies_sent(pool) < 0.06
        await learner.assert_sampled_by(pool, 3)

        # The middle of the chain dies in the middle of an update.
        monkeypatch.setattr(parcels, "PARCEL_BYTES", learner.size // 4)
        before_parcel(monkeypatch, 2, lambda engines, _: psutil.Process(engines[1].pid).kill())
        await learner.step(1).copies_sent(pool)
        await learner.assert_sampled_by(pool, 2)

        # It joins with one whole copy, while the others get only what changed.
        await until(lambda: pool.needs_weights)
        await learner.step().copies_sent(pool)
        assert 0.02 < await learner.step().copies_sent(pool) < 0.06
        await learner.assert_sampled_by(pool, 3)
        assert "whole model" not in caplog.text

        before_parcel(monkeypatch, 1, lambda _, parcel: parcel.buffer[0].add_(1))
        await learner.step().copies_sent(pool)
        assert "does not hold the learner's values of model.embed_tokens.weight" in caplog.text
        await learner.assert_sampled_by(pool, 3)
        assert await learner.step().copies_sent(pool) > 3
        assert pool.restarts == 1
    finally:
        await pool.close()


@pytest.mark.full
@asynchronous
async def test_an_engine_that_freezes_in_the_chain_is_left_out_and_broken_links_cost_no_engine(monkeypatch, caplog):
    pool, learner = build(count=3, stall_seconds=5), Learner()
    await pool.start()
    try:
        await learner.copies_sent(pool)
        before_parcel(monkeypatch, 1, lambda engines, _: psutil.Process(engines[1].pid).suspend())
        await learner.step().copies_sent(pool)
        await learner.assert_sampled_by(pool, 2)

        # As behind a firewall: the first engine is told of a port where nothing answers.
        await until(lambda: pool.needs_weights)
        open_outlet = Station.open_outlet
        monkeypatch.setattr(Station, "open_outlet", lambda self: open_outlet(Station("127.0.0.1")))
        await learner.step().copies_sent(pool)
        assert "could not pass weights to each other" in caplog.text
        await learner.assert_sampled_by(pool, 3)
        assert pool.restarts == 1
    finally:
        await pool.close()


@pytest.mark.full
@pytest.mark.parametrize("name", ["tiny", "tiny-olmo3"])
@asynchronous
async def test_vllm_takes_changes_in_place_and_proves_them(name, monkeypatch, caplog):
    for variable, value in vllm_on_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    pool, learner = build(name, **vllm_on_cpu.SETTINGS, relay=True, max_restarts=0), Learner(name)
    await pool.start()
    try:
        await learner.copies_sent(pool)
        for share, most in [(0.02, 0.06), (1, 1.1)]:
            assert await learner.step(share).copies_sent(pool) < most
            await learner.assert_sampled_by(pool, 1)
        assert "whole model" not in caplog.text

        before_parcel(monkeypatch, 1, lambda _, parcel: parcel.buffer[0].add_(1))
        await learner.step().copies_sent(pool)
        assert "does not hold the learner's values" in caplog.text
        await learner.assert_sampled_by(pool, 1)
    finally:
        await pool.close()

"""The contract suite, through the pool, for each way to run an engine."""

import pytest
import torch

from olmo_rl.engines.config import EngineConfig
from olmo_rl.nn.hub import load_hf_config, model_folder
from tests.engines import vllm_on_cpu
from tests.engines.contract import MAX_LENGTH, MODEL, EngineContract
from tests.engines.waiting import as_tuples


class Unpacking:
    def __init__(self, pool):
        self.pool = pool

    def __getattr__(self, name):
        return getattr(self.pool, name)

    async def generate(self, request):
        return as_tuples(await self.pool.generate(request))

    async def partials(self):
        return {name: as_tuples(parts) for name, parts in (await self.pool.partials()).items()}


class PoolContract(EngineContract):
    settings = {}

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.delenv("RAY_ADDRESS", raising=False)
            for name, value in vllm_on_cpu.ENVIRONMENT.items():
                patch.setenv(name, value)
            config = EngineConfig(**{"precision": "float32", **cls.settings}, max_sequences=16, max_restarts=0)
            yield Unpacking(config.build(load_hf_config(MODEL), model_folder(MODEL), max_length=MAX_LENGTH))


class TestEmbedded(PoolContract):
    pass


class TestTorchOnRay(PoolContract):
    settings = {"ray": True}


class TestVllmOnRay(PoolContract):
    settings = {**vllm_on_cpu.SETTINGS, "ray": True, "verify_weights": True}


@pytest.mark.full
class TestVllm(PoolContract):
    settings = vllm_on_cpu.SETTINGS


@pytest.mark.full
class TestTwoTorchEngines(PoolContract):
    settings = {"count": 2}

import importlib.metadata
import sys

import pytest
import torch

from olmo_rl.engines import layout
from olmo_rl.engines.config import EngineConfig
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_hf_config, model_folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "vlm"}, "Did you mean 'vllm'"),
        ({"count": 0}, "engine.count must be above 0"),
        ({"stall_seconds": float("nan")}, "engine.stall_seconds"),
        ({"max_restarts": -1}, "engine.max_restarts"),
        ({"gpu_memory": 90}, "is a share"),
        ({"tensor_parallel": 2}, "engine.kind=vllm"),
        ({"vllm_args": {"logprobs_mode": "raw_logprobs"}}, "Remove 'logprobs_mode'"),
        ({"ray_address": "auto"}, "host:port"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UsageError, match=message):
        EngineConfig(**settings).validate()


def build(**settings):
    return EngineConfig(**settings).build(load_hf_config("tiny"), model_folder("tiny"), max_length=64)


@pytest.mark.parametrize(
    ("settings", "takes_turns", "deterministic"),
    [
        ({}, True, True),
        ({"take_turns": False}, False, True),
        ({"count": 2}, False, False),
        ({"ray": True}, False, False),
    ],
)
def test_only_one_embedded_engine_is_deterministic_and_takes_turns_on_a_cpu(
    settings, takes_turns, deterministic, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pool = build(**settings)
    assert (pool.takes_turns, pool.deterministic) == (takes_turns, deterministic)


@pytest.mark.skipif(sys.platform == "darwin", reason="vLLM always runs on a Mac's CPU")
def test_vllm_without_a_device_is_refused_unless_it_runs_elsewhere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.32.0")
    for name in ("VLLM_TARGET_DEVICE", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    for ray in (False, True):
        with pytest.raises(UsageError, match=r"needs a GPU.*engine\.kind=torch"):
            EngineConfig(kind="vllm", ray=ray).check_installed()
    EngineConfig(kind="vllm", ray_address="127.0.0.1:6379").check_installed()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.32.0+cpu")
    EngineConfig(kind="vllm").check_installed()


def test_tensor_parallelism_must_divide_the_heads(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    with pytest.raises(UsageError, match="must divide"):
        build(kind="vllm", tensor_parallel=7)


@pytest.mark.parametrize(
    ("settings", "visible", "learners", "expected"),
    [
        ({"count": 2, "tensor_parallel": 2}, "76543210", 4, (False, list("3210"))),
        ({"ray": True}, "012", 1, (False, ["1"])),
        ({}, "5", 1, (True, ["5"])),
        ({"take_turns": True}, "01", 1, (True, ["0"])),
        ({"take_turns": False}, "0", 1, None),
        ({"ray": True}, "0", 1, None),
        ({"count": 5}, "01234567", 4, None),
    ],
)
def test_engines_leave_the_learners_their_gpus(settings, visible, learners, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(learners))
    config = EngineConfig(kind="vllm", **settings)
    if expected is None:
        with pytest.raises(UsageError, match=f"this machine has {len(visible) - learners} beside"):
            layout.choose_gpus(config, list(visible), own=0)
    else:
        assert layout.choose_gpus(config, list(visible), own=0) == expected

import asyncio
import importlib.metadata
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from olmo_rl.cli.main import main
from olmo_rl.distributed.driver import check_assigned_gpus, check_driver
from olmo_rl.engines import layout
from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.remote import host
from olmo_rl.errors import UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.processes.child import Exit
from tests.engines.waiting import until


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
        ({"relay": True}, "processes of their own"),
        ({"relay": True, "kind": "vllm", "tensor_parallel": 2}, "no tensor parallelism"),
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
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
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
        ({"count": 4}, "0123", 0, (False, list("0123"))),
        ({"count": 5}, "01234567", 4, None),
    ],
)
def test_engines_leave_the_learners_their_gpus(settings, visible, learners, expected):
    config = EngineConfig(kind="vllm", **settings)
    if expected is None:
        with pytest.raises(UsageError, match=f"this machine has {len(visible) - learners} beside"):
            layout.choose_gpus(config, list(visible), own=0, learners=learners)
    else:
        assert layout.choose_gpus(config, list(visible), own=0, learners=learners) == expected


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """A machine like those of ai2/jupiter, with PyPI's PyTorch."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 570.124.06; echo 570.124.06")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.32.0")
    for name in ("VLLM_TARGET_DEVICE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(sys.platform == "darwin", reason="vLLM always runs on a Mac's CPU")
@pytest.mark.parametrize("address", [None, "127.0.0.1:6379"])
def test_an_old_driver_is_named_and_the_cpu_is_not_advised(old_driver, address):
    with pytest.raises(UsageError, match=r"570\.124\.06.*CUDA 13\.0, needs 580.*launch\.cuda=12") as raised:
        EngineConfig(kind="vllm", ray_address=address).check_installed()
    assert "kind=torch" not in str(raised.value) and "CPU" not in str(raised.value)


def test_the_torch_engine_says_that_it_leaves_a_gpu_unused_unless_that_is_hidden(old_driver, monkeypatch, caplog):
    build()
    assert "needs 580 or later" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    build()
    assert not caplog.text
    with pytest.raises(UsageError, match="needs 580"):
        check_driver(assigned_gpus=8)


@pytest.mark.parametrize("recipe", ["tiny", "reward-model"])
def test_a_beaker_job_from_another_launcher_does_not_train_on_its_cpus(
    old_driver, recipe, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("BEAKER_ASSIGNED_GPU_COUNT", "8")
    assert main(["train", recipe, "--model=tiny", f"--save-folder={tmp_path}/run"]) == 2
    assert "needs 580" in capsys.readouterr().err and not (tmp_path / "run").exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_assigned_gpus()


def test_without_a_learner_engines_take_every_gpu_and_weights_come_over_gloo(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for name in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    config = EngineConfig(kind="vllm", tensor_parallel=2, precision="bfloat16").for_every_gpu()
    given = []

    async def launch_here(module, variables, stop):
        given.append(variables["CUDA_VISIBLE_DEVICES"])
        await stop.wait()
        return Exit(137)

    async def start_briefly():
        starting = asyncio.create_task(pool.start())
        await until(lambda: len(given) == 4)
        starting.cancel()
        await asyncio.wait([starting])

    specs, make_spec = [], layout.EngineSpec
    monkeypatch.setattr(layout, "EngineSpec", lambda **fields: specs.append(make_spec(**fields)) or specs[0])
    monkeypatch.setattr(layout, "launch_here", launch_here)
    pool = config.build(load_hf_config("tiny"), model_folder("tiny"), max_length=64, learners=0)
    asyncio.run(start_briefly())
    assert sorted(given) == ["0,1", "2,3", "4,5", "6,7"]
    assert (specs[0].transport, specs[0].gpu_memory) == ("gloo", 0.9)


def test_the_float32_head_reaches_the_folder_that_vllm_reads(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for wanted in (True, False):
        hf_config = pickle.loads(pickle.dumps(ModelConfig("tiny", float32_head=wanted).engine_config()))
        folder = host._model_folder(SimpleNamespace(hf_config=hf_config, tokenizer_files={}))
        assert (getattr(AutoConfig.from_pretrained(folder), "head_dtype", None) == "float32") is wanted


def test_the_engines_of_a_run_from_a_float32_heads_export_follow_that_run(tmp_path):
    ModelConfig("tiny", float32_head=True).engine_config().save_pretrained(tmp_path)
    assert "head_dtype" in (tmp_path / "config.json").read_text()
    assert "head_dtype" not in ModelConfig(str(tmp_path)).engine_config().to_dict()
    assert ModelConfig(str(tmp_path), float32_head=True).engine_config().head_dtype == "float32"

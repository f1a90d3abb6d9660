import json
import socket

import pytest
import torch
from olmo_core.nn.transformer import TransformerConfig

from olmo_rl.cli.main import main
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.presets import PUBLISHED
from olmo_rl.recipes.catalog import RECIPES, load_recipe
from olmo_rl.rehearsal import step
from olmo_rl.rehearsal.report import rehearse
from olmo_rl.rehearsal.shapes import offline_hf_config
from olmo_rl.rehearsal.tracker import CountingFakeMode
from olmo_rl.run.overrides import override, parse_flags

GIB = 2**30
GPU_RECIPES = [name for name in RECIPES if load_recipe(name).launch.weka]
QWEN3_4B = 151936 * 2560 + 36 * (2 * 2560 * 4096 + 2 * 2560 * 1024 + 3 * 2560 * 9728 + 2 * 2560 + 2 * 128) + 2560


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A rehearsal used the network."))


def rehearsed(recipe, *flags, quick=True):
    return rehearse(override(load_recipe(recipe), parse_flags(list(flags))), quick=quick)


def statuses(rehearsal):
    return {check.name: check.status for check in rehearsal.checks}


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_gpu_recipe_passes(recipe):
    rehearsal = rehearsed(recipe)
    assert rehearsal.ok, "\n".join(rehearsal.lines())
    assert statuses(rehearsal)["learner memory"] == statuses(rehearsal)["engine cache"] == "passed"


def test_no_recipe_for_vllm_is_left_out():
    engines = {name: getattr(load_recipe(name).data_loader, "engine", None) for name in RECIPES}
    assert [name for name, engine in engines.items() if engine is not None and engine.kind == "vllm"] == GPU_RECIPES


def test_qwen3_4b_by_hand():
    rehearsal = rehearsed("qwen3-4b-dapo-math")
    shard = 4 * QWEN3_4B / 4
    assert rehearsal.learner[:3] == pytest.approx((shard, 2 * shard, shard), rel=1e-3)
    engine, token = rehearsal.engine, 2 * 36 * 2 * 8 * 128
    assert (engine.weights, engine.sequence, engine.allowed) == (2 * QWEN3_4B, token * 10240, 72 * GIB)
    assert engine.in_flight == 5 * 8 * 16 / 4
    assert engine.tokens_each == (68 * GIB - 2 * QWEN3_4B) // (160 * token)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_layer_gives_the_peak_that_a_few_foretell(recipe):
    whole = rehearsed(recipe, quick=False)
    assert whole.ok and whole.learner_peak_gib == pytest.approx(rehearsed(recipe).learner_peak_gib, rel=0.03)


def test_the_command_prints_json_and_fails_a_pack_of_any_size_that_does_not_fit(capsys):
    command = ["rehearse", "one-gpu", "--model=tiny"]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert 0 < json.loads(out)["learner_peak_gib"] < 1 and "not checkable  machines" in err
    assert main([*command, f"--train_module.pack_tokens={10**12}"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["learner_peak_gib"] > 80 and not json.loads(out)["ok"]
    assert "failed  learner memory" in err and "Lower train_module.pack_tokens" in err
    assert main([*command, "--train_module.pack_tokens=0"]) == 2


def test_an_oversized_pack_fails_a_real_recipe():
    rehearsal = rehearsed("one-gpu", "--train_module.pack_tokens=65536", "--train_module.ac_config=null")
    assert not rehearsal.ok and statuses(rehearsal)["learner memory"] == "failed"


@pytest.mark.parametrize(
    ("flag", "check", "status"),
    [
        ("--data_loader.engine.gpu_memory=0.06", "engine cache", "failed"),
        ("--launch.weka={}", "save folder", "failed"),
        ("--model.routing_replay=true", "model", "failed"),
        ("--model.name=nobody/unknown", "memory", "not checkable"),
        ("--model.name=/weka/oe-adapt-default/model", "memory", "not checkable"),
    ],
)
def test_only_a_failed_check_fails_it(flag, check, status):
    rehearsal = rehearsed("one-gpu", flag)
    assert statuses(rehearsal)[check] == status and rehearsal.ok == (status != "failed")


def tiny_memory(*flags):
    return rehearsed("one-gpu", "--model.name=tiny", "--train_module.ac_config=null", *flags).learner


def test_activations_fall_with_the_context_parallel_degree():
    flags = ["--launch.learners=[2]", "--train_module.pack_tokens=32768"]
    one, two = tiny_memory(*flags), tiny_memory(*flags, "--train_module.cp_config.degree=2")
    assert two.weights == one.weights and 0.45 < two.activations / one.activations < 0.6


@pytest.mark.parametrize("flag", ["deterministic=true", "attention=blocks"])
def test_a_run_with_no_flash_kernel_is_measured(flag):
    assert tiny_memory(f"--train_module.{flag}").activations == pytest.approx(tiny_memory().activations, rel=0.5)


def test_float32_takes_more_than_bfloat16():
    assert tiny_memory("--train_module.precision=float32").activations > tiny_memory().activations


def test_tensor_parallelism_divides_the_weights():
    divided = tiny_memory("--launch.learners=[2]", "--train_module.tp_config.degree=2")
    assert divided.weights == pytest.approx(tiny_memory().weights / 2, rel=0.05)


def test_a_step_that_needs_values_is_listed_and_does_not_fail(monkeypatch):
    monkeypatch.setattr(step, "run_largest_pack", lambda *_: torch.empty(1000).nonzero())
    rehearsal = rehearsed("one-gpu", "--model.name=tiny", "--train_module.pack_tokens=1234")
    assert rehearsal.ok and rehearsal.learner is None
    assert "not checkable  memory: The step uses aten.nonzero" in rehearsal.lines()[-1]


def test_a_step_that_raises_fails_it_with_no_traceback(monkeypatch):
    monkeypatch.setattr(step, "run_largest_pack", lambda *_: torch.empty(2) @ torch.empty(3))
    rehearsal = rehearsed("one-gpu", "--model.name=tiny", "--train_module.pack_tokens=1235")
    assert not rehearsal.ok and "failed  training step: It raised RuntimeError" in rehearsal.lines()[-1]


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp_config", "cp_config"])
def test_an_activation_budget_compiles_when_ranks_share_a_pack(layout):
    rehearsal = rehearsed("qwen3-4b-dapo-math", "--model.name=tiny", f"--train_module.{layout}.degree=2")
    assert statuses(rehearsal).get("learner memory") == "passed", rehearsal.lines()[-1]


def test_a_frozen_reference_adds_its_weights_in_bfloat16():
    with_reference = tiny_memory("--train_module.loss.kl_weight=0.1")
    assert with_reference.weights == pytest.approx(1.5 * tiny_memory().weights, rel=0.02)


def test_the_count_follows_views_frees_and_resized_storage():
    mode = CountingFakeMode()
    with mode.counting():
        first = torch.empty(1024, 256)
        view = first[:1]
        del first
        second = torch.empty(1024, 512).softmax(0)
        assert (mode.alive, mode.peak) == (3 << 20, 5 << 20)
        del view
        second.untyped_storage().resize_(0)
        assert mode.alive == 0


@pytest.mark.parametrize("preset", PUBLISHED)
def test_the_table_of_sizes_agrees_with_olmo_cores_presets(preset):
    model = architecture_of(offline_hf_config(ModelConfig(preset)))
    theirs = getattr(TransformerConfig, preset)(model.vocab_size, attn_backend="torch")
    count = sum(torch.Size(shape).numel() for shape in model.shapes().values())
    # These presets differ from the published models, which have this many billion parameters.
    published = {"qwen3_14B": 14.8, "qwen3_32B": 32.8, "llama3_1B": 1.24, "llama3_70B": 70.6}
    assert count == pytest.approx(published.get(preset, theirs.num_params / 1e9) * 1e9, rel=0.004)

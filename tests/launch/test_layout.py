import pytest

from olmo_rl.launch.layout import Layout, plan_layout
from olmo_rl.launch.memory import GIB, estimate, model_sizes
from olmo_rl.launch.node import engine_gpus
from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.run.overrides import override

QWEN = "qwen3-4b-dapo-math"
ENGINE = "data_loader.engine"


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        (QWEN, {}, Layout(1, 8, [4], 4, False)),
        (QWEN, {f"{ENGINE}.count": 12}, Layout(2, 8, [4], 12, True)),
        (QWEN, {"launch.nodes": 2}, Layout(2, 4, [4], 4, True)),
        (QWEN, {"launch.learners": [8, 8], f"{ENGINE}.count": 16}, Layout(4, 8, [8, 8], 16, True)),
        # Two GPUs are left beside the learners, but an engine cannot span nodes.
        (
            QWEN,
            {"launch.learners": [6], f"{ENGINE}.count": 2, f"{ENGINE}.tensor_parallel": 4},
            Layout(2, 8, [6], 8, True),
        ),
        ("olmo3-7b-math", {}, Layout(4, 8, [8], 24, True)),
        ("one-gpu", {}, Layout(1, 1, [1], 0, False)),
        ("one-gpu", {f"{ENGINE}.take_turns": False}, Layout(1, 2, [1], 1, False)),
        ("tiny", {"launch.gpus": 0, "launch.learners": [1, 1]}, Layout(2, 0, [1, 1], 0, False)),
    ],
)
def test_layouts(recipe, changes, expected):
    assert plan_layout(override(load_recipe(recipe), changes)) == expected


def test_engines_get_the_gpus_after_the_learners():
    assert engine_gpus({"BEAKER_ASSIGNED_GPU_COUNT": "8"}, 6) == ["6", "7"]
    assert engine_gpus({"BEAKER_ASSIGNED_GPU_COUNT": "3", "CUDA_VISIBLE_DEVICES": "5,GPU-a,2"}, 1) == ["GPU-a", "2"]
    assert engine_gpus({"BEAKER_ASSIGNED_GPU_COUNT": "0"}, 2) == []


def test_the_estimate_of_qwen3_4b_by_hand():
    config = load_recipe(QWEN)
    learner, engine = estimate(config, plan_layout(config), model_sizes(config.model.name, download=False))
    layer = 2 * 2560 * 4096 + 2 * 2560 * 1024 + 3 * 2560 * 9728 + 2 * 2560 + 2 * 128
    parameters = 151936 * 2560 + 36 * layer + 2560
    assert learner.parts["weights"] + learner.parts["gradients and Adam"] == 16 * parameters / 4
    assert engine.parts["weights"] == 2 * parameters
    assert engine.parts["cache of one sequence"] == 2 * 36 * 2 * 8 * 128 * 10240
    assert engine.room == 72 * GIB


@pytest.mark.parametrize("recipe", [QWEN, "olmo3-7b-math", "one-gpu"])
def test_the_recipes_fit(launch, recipe):
    _, err = launch(recipe, "--dry-run")
    assert "Each learner's GPU: about" in err and "Each engine's GPU" in err and "warning" not in err


@pytest.mark.parametrize(
    ("argument", "warning"),
    [
        ("--launch.learners=1", "may not fit. Raise launch.learners"),
        ("--model=qwen3_32B", "may not fit"),
        ("--data_loader.engine.gpu_memory=0.1", "may not fit. Raise data_loader.engine.tensor_parallel"),
        ("--model=nobody/unknown", "no memory estimate"),
        ("--model=/weka/oe-adapt-default/model", "no memory estimate"),
        ("--launch.gpus=6", "4 GPU(s) would be idle"),
    ],
)
def test_warnings(launch, argument, warning):
    assert warning in launch(QWEN, argument, "--dry-run")[1]

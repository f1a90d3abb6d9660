import pytest

from olmo_rl.launch.layout import Layout, plan_layout
from olmo_rl.launch.node.manifest import Manifest
from olmo_rl.launch.node.variables import divide_gpus, learner_variables, network_variables
from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.rehearsal.step import measure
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
        ("one-gpu", {"launch.judge.gpus": 2}, Layout(1, 3, [1], 0, False, 2)),
        (QWEN, {"launch.judge.gpus": 4}, Layout(2, 6, [4], 4, True, 4)),
        ("olmo3-7b-math", {"launch.judge.gpus": 4, f"{ENGINE}.count": 20}, Layout(4, 8, [8], 20, True, 4)),
        ("tiny", {"launch.gpus": 0, "launch.learners": [1, 1]}, Layout(2, 0, [1, 1], 0, False)),
    ],
)
def test_layouts(recipe, changes, expected):
    assert plan_layout(override(load_recipe(recipe), changes)) == expected


def test_a_nodes_gpus_go_to_learners_then_engines_then_the_judge():
    gpus = divide_gpus(["5", "GPU-a", "2", "3"], learners=1, judge=1)
    assert gpus == (["5"], ["GPU-a", "2"], ["3"])
    assert learner_variables(Manifest("train", [1]), gpus, {}) == {
        "NUM_NODES": "1",
        "CUDA_VISIBLE_DEVICES": "5,GPU-a,2",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    }
    alone = divide_gpus(["0"], learners=1, judge=0)
    assert learner_variables(Manifest("train", [1], engine_shares_gpu=True), alone, {}) == {"NUM_NODES": "1"}
    assert learner_variables(Manifest("train", [1]), alone, {"PYTORCH_CUDA_ALLOC_CONF": ""}) == {"NUM_NODES": "1"}


def test_one_node_keeps_to_loopback_and_several_use_infiniband():
    host = {"BEAKER_NODE_HOSTNAME": "jupiter-cs-aus-101"}
    assert network_variables("127.0.0.1", 1, host) == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    assert network_variables("127.0.0.1", 2, host)["NCCL_SOCKET_IFNAME"] == "ib"
    assert "NCCL_SOCKET_IFNAME" not in network_variables("127.0.0.1", 2, host | {"NCCL_SOCKET_IFNAME": "eth0"})


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ([], "The rehearsal passes."),
        (["--launch.gpu_gib=2"], "warning: learner memory, failed: A pack of"),
        (["--model=/weka/data/model"], "warning: memory, not checkable"),
        (["--launch.gpus=3"], "warning: 2 GPU(s) would be idle"),
        (["--launch.cuda=13"], "warning: CUDA 13 is not known to suit ai2/jupiter"),
    ],
)
def test_launch_reports_the_rehearsal_and_its_doubts(launch, monkeypatch, flags, line):
    monkeypatch.setattr("olmo_rl.rehearsal.report.measure", measure)
    _, err = launch("tiny", "--launch.weka.data=/weka/data", *flags, "--dry-run")
    assert line in err and ("warning" in err) == ("warning" in line)

"""Dividing packs between ranks changes no log-prob and no gradient. Many checks share one set of ranks."""

import dataclasses
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_world_size
from olmo_core.train.train_module import TransformerContextParallelConfig, TransformerDataParallelConfig

from olmo_rl.errors import UsageError
from olmo_rl.learner._upstream import group_timeout
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.core import Learner
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.learner.settings import UlyssesConfig
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.nn.tiny import random_model_folder
from olmo_rl.types import Datum
from tests.learner.helpers import assert_close, assert_same, make_data, make_learner, step_gradients
from tests.learner.test_parallel import AC, DDP, HSDP, TP, coupled
from tests.nn import flash_on_cpu
from tests.ranks import run_ranks

CP = {"cp_config": UlyssesConfig(2)}
CP4 = {"cp_config": TransformerContextParallelConfig.ulysses(4)}
# Its only target is in the last rank's rows.
ONE_TARGET = Datum(list(range(9)), {"target_tokens": list(range(9)), "weights": [0.1] * 9}, 8, "last")


def by_sequence(logprobs, entropy, inputs):
    """Every token's loss depends on its whole sequence, whose rows lie on several ranks."""
    sums = torch.zeros(len(logprobs)).index_add(0, inputs["sequence_ids"], logprobs)[inputs["sequence_ids"]]
    return (sums / 50).exp() * inputs["weights"] - entropy / 100, {}


def results(model, layout, kernel="blocks", lora=None, scalar_head=False):
    config = LearnerConfig(precision="float32", pack_tokens=100, **layout)
    learner = Learner(config, ModelConfig(model, lora), scalar_head=scalar_head)
    learner.model.kernel = kernel
    for name, parameter in learner.policy.parameters.items():
        if name.endswith(("lora_b", "score.weight")):
            parameter.detach().fill_(0.01)
    result = learner.forward_backward(make_data(2, 3), by_sequence)
    learner.forward_backward([ONE_TARGET], "cross_entropy")
    learner.forward_backward_custom(make_data(1, 2, seed=1), coupled)
    gradients, step = step_gradients(learner)
    visits = sorted((visit.sample, visit.tokens, visit.checksum, visit.context_checksum) for visit in step.visits)
    return result.logprobs, gradients, visits


def variants(layout):
    yield "plain", layout, {"kernel": "torch"}
    yield "lora", layout | AC, {"lora": LoraConfig(4)}
    yield "score", layout, {"scalar_head": True}


def check_layouts(model, expected, cases):
    flash_on_cpu.install()
    for name, layout, options in cases:
        logprobs, gradients, visits = results(model, layout, **options)
        assert_close(logprobs, expected[name][0])
        assert_close(gradients, expected[name][1], 3e-5)
        assert visits == expected[name][2]
    if get_world_size() == 4:
        with pytest.raises(UsageError, match="cp_config.degree must divide the 2 key-value heads"):
            make_learner(**CP4)
        check_hsdp()
    else:
        check_frozen_weights_in_bfloat16(expected["bfloat16"])


def check_frozen_weights_in_bfloat16(alone):
    learner = make_learner("tiny-olmo3", precision="bfloat16", deterministic=True)
    assert_same(learner.forward(make_data()), alone)  # One process rounds just as FSDP does.
    assert_same(ReferenceConfig().build(learner).forward(make_data()), alone)
    adapted = make_learner("tiny-olmo3", LoraConfig(4), precision="bfloat16", deterministic=True)
    assert_same(adapted.forward_backward(make_data(), "cross_entropy").logprobs, alone)
    assert adapted.optim_step().grad_norm > 0


def check_hsdp():
    """The replicas meet once a call, in groups that wait as long as the world does."""
    dist.group.WORLD.set_timeout(timedelta(hours=3))
    hsdp = TransformerDataParallelConfig(DataParallelType.hsdp, num_replicas=2)
    learner, all_reduce, reduced = make_learner(pack_tokens=40, dp_config=hsdp), dist.all_reduce, []
    for group in [*learner.ranks.mesh.get_all_groups(), learner.ranks.dp_group]:
        assert group_timeout(group, learner.device) == timedelta(hours=3)
    data = make_data(6, 2)
    assert len(learner.packing.plan([torch.tensor(datum.model_input).numpy() for datum in data], 4, 64)[0]) > 1
    dist.all_reduce = lambda tensor, **options: reduced.append(tensor.numel()) or all_reduce(tensor, **options)
    learner.forward_backward(data, "cross_entropy")
    dist.all_reduce = all_reduce
    assert sum(reduced) == sum(parameter.to_local().numel() for parameter in learner.policy.parameters.values())
    whole, _ = step_gradients(learner)

    # What a failed call left behind is neither stepped on nor carried into the next step.
    learner = make_learner(pack_tokens=40, dp_config=hsdp)
    run, passes = learner.policy.run, []
    learner.policy.run = lambda *args: 1 / 0 if passes else passes.append(1) or run(*args)
    with pytest.raises(ZeroDivisionError):
        learner.forward_backward([dataclasses.replace(datum, id=None) for datum in data], "cross_entropy")
    learner.policy.run = run
    assert learner.optim_step().skipped
    learner.forward_backward(data, "cross_entropy")
    assert_same(step_gradients(learner)[0], whole)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [("plain", CP, {}), ("plain", CP | DDP, {}), *variants(CP)]),
        (4, [("plain", CP4, {}), ("plain", CP | HSDP, {})]),
        pytest.param(4, [("plain", CP, {}), ("plain", CP | TP, {}), *variants(CP4)], marks=pytest.mark.full),
    ],
)
def test_log_probs_gradients_and_visits_equal_those_of_one_process(ranks, cases, tmp_path, monkeypatch):
    hf_config = load_hf_config("tiny-olmo3")  # It has a sliding window, and a norm across all heads.
    hf_config.update({"num_attention_heads": 8, "num_key_value_heads": 4})
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        model = str(random_model_folder("four-heads", lambda: hf_config))
    expected = {
        "plain": results(model, {}),
        "lora": results(model, {}, lora=LoraConfig(4)),
        "score": results(model, {}, scalar_head=True),
        "bfloat16": make_learner("tiny-olmo3", precision="bfloat16", deterministic=True).forward(make_data()),
    }
    run_ranks(check_layouts, ranks, model, expected, cases)


def check_experts(expected):
    flash_on_cpu.install()
    logprobs, gradients, visits = results("tiny-moe", CP)
    assert_close(logprobs, expected[0])
    assert_close(gradients, expected[1], 3e-5)
    assert visits == expected[2]


@pytest.mark.full
def test_a_mixture_of_experts_equals_one_process():
    expected = results("tiny-moe", {})
    assert any("experts" in name and gradient.any() for name, gradient in expected[1].items())
    run_ranks(check_experts, 2, expected)

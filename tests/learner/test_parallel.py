"""Every layout gives transformers' gradient. Many checks share one set of ranks, since starting them is the cost."""

import dataclasses
import math
import weakref

import pytest
import torch
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerDataParallelConfig,
    TransformerTensorParallelConfig,
)
from peft import PeftModel

from olmo_rl.errors import UsageError
from olmo_rl.learner.sampler import Sampler
from olmo_rl.nn.config import LoraConfig
from tests.learner.helpers import (
    assert_close,
    assert_near_gradients,
    assert_same,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    snapshot,
    step_gradients,
    train,
)
from tests.learner.test_sampler import check_on_policy
from tests.ranks import run_ranks

DDP = {"dp_config": TransformerDataParallelConfig(DataParallelType.ddp)}
HSDP = {"dp_config": TransformerDataParallelConfig(DataParallelType.hsdp, num_replicas=2)}
FINE = {"dp_config": TransformerDataParallelConfig(DataParallelType.fsdp, wrapping_strategy="fine_grained")}
TP = {"tp_config": TransformerTensorParallelConfig(2)}
AC = {"ac_config": TransformerActivationCheckpointingConfig()}
LAYOUTS = {
    2: [
        ("tiny", {}),
        ("tiny-olmo3", AC),
        ("tiny-llama", DDP),
        ("tiny-llama", FINE | {"ac_config": TransformerActivationCheckpointingConfig("selected_ops")}),
        ("tiny", {"ac_config": TransformerActivationCheckpointingConfig("selected_modules", modules=["*.attention"])}),
        ("tiny", TP | AC),
        ("tiny-qwen2", TP),
        ("tiny-olmo3", TP),
        ("tiny-moe", FINE | AC),
    ],
    4: [("tiny-llama", {}), ("tiny", HSDP), ("tiny", DDP), ("tiny", TP)],
}


def check_layouts(expected):
    data = make_data()
    for name, layout in LAYOUTS[get_world_size()]:
        gradients, logprobs = expected[name]
        learner = make_learner(name, pack_tokens=100, **layout)
        assert_close(learner.forward(data, temperature=0.7), logprobs)
        # The second call has one sample, so some rank has no work.
        first = learner.forward_backward(data[:-1], "cross_entropy", temperature=0.7)
        learner.forward_backward(data[-1:], "cross_entropy", temperature=0.7)
        learner.forward_backward([], "cross_entropy")
        assert_close(first.logprobs, logprobs[:-1])
        found, step = step_gradients(learner)
        assert_close(found, gradients)
        assert step.grad_norm == pytest.approx(float(torch.nn.utils.get_total_norm(gradients.values())), rel=1e-5)
        assert sorted(visit.sample for visit in step.visits) == [datum.id for datum in data]
        assert {visit.rank for visit in step.visits} == set(range(learner.ranks.dp_size))
        assert not learner.optim_step().skipped


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_layout_gives_the_gradient_of_transformers(ranks):
    data = make_data()
    with torch.no_grad():
        logprobs = {name: hf_logprobs(hf_model(name), data, 0.7) for name, _ in LAYOUTS[ranks]}
    expected = {name: (hf_gradients(name, data, 0.7), logprobs[name]) for name in logprobs}
    run_ranks(check_layouts, ranks, expected)


def grad_norm(cuts, **settings):
    learner, data = train(make_learner("tiny-qwen2", LoraConfig(32), deterministic=True), 1), make_data(2, 4)
    learner.packing = dataclasses.replace(learner.packing, **settings)
    for start, end in zip(cuts, cuts[1:], strict=False):
        learner.forward_backward(data[start:end], "cross_entropy")
    return learner.optim_step().grad_norm


def split_norms():
    exact = [grad_norm(cuts) for cuts in ([0, 8], [0, 4, 8], [0, 8])]
    return exact, [grad_norm(cuts, sequences=None) for cuts in ([0, 8], [0, 4, 8])]


def test_splitting_a_batch_over_calls_changes_no_bit_on_four_ranks():
    for exact, packed in run_ranks(split_norms, 4):
        assert exact[0] > 0 and len(set(exact)) == 1
        assert packed == pytest.approx(exact[:2], rel=1e-6)
        assert packed[0] == pytest.approx(packed[1], rel=1e-6)


def coupled(data, logprobs):
    return torch.stack([values.mean() for values in logprobs]).logsumexp(0), {}


def lora_and_custom_gradients():
    learner = make_learner(lora=LoraConfig(4), pack_tokens=60, **AC)
    for name, parameter in learner.policy.parameters.items():
        if name.endswith("lora_b"):
            parameter.detach().fill_(0.01)
    with pytest.raises(ZeroDivisionError):
        learner.forward_backward_custom(make_data(), lambda *_: 1 / 0)
    learner.forward_backward_custom(make_data(), coupled)
    return step_gradients(learner)[0]


def check_refusals_and_skips():
    learner, data = make_learner("tiny-llama"), make_data(1, 2)
    with pytest.raises(UsageError, match="Datum 1.*first_target"):
        learner.forward_backward([data[0], dataclasses.replace(data[1], first_target=-get_rank())], "cross_entropy")
    with pytest.raises(UsageError, match="different data"):
        learner.forward_backward(data[get_rank() :], "cross_entropy")
    assert all(parameter.grad is None for parameter in learner.model.parameters())
    with pytest.raises(UsageError, match="shard_degree"):
        make_learner(dp_config=TransformerDataParallelConfig(DataParallelType.hsdp, shard_degree=3))
    with pytest.raises(UsageError, match="LoRA"):
        make_learner(lora=LoraConfig(), **TP)

    before = snapshot(learner)
    data[1].loss_fn_inputs["weights"][-1] = math.inf
    learner.forward_backward(data, "cross_entropy")
    step = learner.optim_step()
    assert (step.skipped, step.culprits, step.visits) == (True, ["0.1"], [])
    assert_same(snapshot(learner), before)


def check_no_whole_copy():
    learner = make_learner("tiny-qwen2")
    assert all(2 * value.to_local().numel() == value.numel() for value in learner.policy.parameters.values())
    sent = []
    for _, tensor in learner.weights().tensors():
        sent.append(weakref.ref(tensor.untyped_storage()))
        assert sum(storage() is not None for storage in sent) <= 2


def check_primitives(folder):
    check_refusals_and_skips()
    check_no_whole_copy()

    # A pass with no backward, just before a step, must leave no stale head.
    learner = make_learner("tiny-llama")
    learner.forward_backward(make_data(), "cross_entropy")
    learner.forward(make_data())
    learner.optim_step(lr=1e-2)
    samples = check_on_policy(learner, Sampler(learner))

    saver = train(make_learner())
    saver.save_state(folder)
    saver.export(folder / "model")
    train(make_learner(lora=LoraConfig(4))).export(folder / "adapter")
    saved, loader = snapshot(saver), make_learner()
    loader.load_state(folder)
    assert_same(snapshot(train(loader, first=2)), snapshot(train(saver, first=2)))

    mixed = make_learner(precision="bfloat16")
    mixed.forward_backward(make_data(), "cross_entropy")
    return samples, saved, lora_and_custom_gradients(), step_gradients(mixed)[0]


def test_the_primitives_under_fsdp(tmp_path):
    (samples, saved, custom, mixed), other = run_ranks(check_primitives, 2, tmp_path)
    assert samples == other[0]
    assert_close(custom, lora_and_custom_gradients())
    assert_near_gradients(mixed, hf_gradients("tiny", make_data()))
    alone = make_learner()
    alone.load_state(tmp_path)
    assert_same(snapshot(alone), saved)
    assert_same(dict(hf_model(tmp_path / "model").named_parameters()), saved)
    adapted = PeftModel.from_pretrained(hf_model("tiny"), tmp_path / "adapter")
    assert_close(hf_logprobs(adapted, make_data()), train(make_learner(lora=LoraConfig(4))).forward(make_data()), 1e-3)

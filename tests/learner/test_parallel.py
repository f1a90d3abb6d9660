"""Every layout gives transformers' gradient. Many checks share one set of ranks, since starting them is the cost."""

import pytest
import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerDataParallelConfig,
    TransformerTensorParallelConfig,
)

from olmo_rl.errors import UsageError
from olmo_rl.nn.config import LoraConfig
from olmo_rl.types import Datum
from tests.learner.helpers import (
    assert_close,
    assert_same,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    snapshot,
    step_gradients,
)
from tests.ranks import run_ranks

DDP = {"dp_config": TransformerDataParallelConfig(DataParallelType.ddp)}
HSDP = {"dp_config": TransformerDataParallelConfig(DataParallelType.hsdp, num_replicas=2)}
TP = {"tp_config": TransformerTensorParallelConfig(2)}
AC = {"ac_config": TransformerActivationCheckpointingConfig()}
LAYOUTS = {
    2: [
        ("tiny", {}),
        ("tiny-olmo3", AC),
        ("tiny-llama", DDP),
        ("tiny", TP | AC),
        ("tiny-qwen2", TP),
        ("tiny-olmo3", TP),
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

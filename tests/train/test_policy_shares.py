"""A step on real ranks, of which only the first has the batch."""

import pytest
import torch
import torch.distributed as dist

from olmo_rl.errors import UsageError
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.train import policy_shares
from olmo_rl.types import Turn
from tests.groups import episode, group
from tests.ranks import run_ranks
from tests.train.test_policy_module import GROUPS, build, snapshot

TURNS = (Turn(2, (90, 91)), Turn(1, (92,), kept=3), Turn(1))
BATCH = [*GROUPS, group(episode([10, 11, 12, 13], 1.0, turns=TURNS), episode([20], 0.0), id=3)]


def with_entropy_bonus(logprobs, entropy, inputs):
    ratio = (logprobs - inputs["old"]).exp()
    return (-ratio * inputs["advantages"] - 0.1 * entropy) * inputs["weights"], {}


def take_a_step():
    def no_pickles(*args, **kwargs):
        raise AssertionError("an object was pickled for another rank")

    def noting(flat):
        received.extend(flat["samples"])
        return unflatten(flat)

    received, unflatten = [], policy_shares._unflatten
    loss = PolicyLossConfig(with_entropy_bonus, kl_weight=0.5)
    module = build(mini_batches=2, epochs=2, pack_tokens=12, loss=loss, reference=ReferenceConfig(pack_sequences=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "_object_to_tensor", no_pickles)
        patch.setattr(policy_shares, "_unflatten", noting)
        is_first = module.control.rank == 0
        with pytest.raises(UsageError, match="Sample 0.0 has token ids outside"):
            module.train_batch({"groups": [group(episode([10**6], 1.0))] if is_first else ()})
        module.train_batch({"groups": BATCH if is_first else ()})
        module.optim_step()
    return snapshot(module), module.metrics, received


def test_each_rank_gets_only_its_own_sequences_and_the_step_is_that_of_one_rank():
    weights, metrics, everything = take_a_step()
    by_rank = run_ranks(take_a_step, 2)
    assert sorted(by_rank[0][2] + by_rank[1][2]) == sorted(everything) and len(everything) == 9
    for rank_weights, rank_metrics, received in by_rank:
        assert 0 < len(received) < len(everything)
        torch.testing.assert_close(rank_weights, weights, atol=2e-5, rtol=0)
        assert rank_metrics["batch/trained_tokens"] == 2 * 17
        assert rank_metrics["loss/policy_avg"] == pytest.approx(metrics["loss/policy_avg"], abs=1e-5)

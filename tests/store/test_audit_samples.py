"""Faults planted in a real step on episodes of turns, which the audit must name."""

import dataclasses
import json

import pytest

from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.store.audit_samples import SampleAudit
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.store.witness import read_witness_record, write_witness_record
from olmo_rl.train import policy_batch
from olmo_rl.types import NO_VERDICT, Turn
from tests.groups import episode, group
from tests.train.test_policy_module import build

REWRITTEN = episode([10, 11, 12, 13], 1.0, turns=(Turn(2, (90, 91)), Turn(1, (92,), kept=3), Turn(1)))
GROUPS = (group(REWRITTEN, episode([20, 21], 0.0), episode([22], 0.5), episode([23], 7.0, masked=NO_VERDICT)),)


def witness(**settings):
    module = build(**settings)
    module.train_batch({"groups": GROUPS})
    module.optim_step()
    return module.take_witness_record()


def problems(record):
    return list(SampleAudit(StepRollouts(1, GROUPS, (), (), 1, (), 1.0, 0), record).problems())


def spoil(monkeypatch, change):
    """Changes the first context of sample 0.0 on its way to the learner."""
    original = policy_batch._sequences

    def spoiled(sample, weight):
        first, *rest = original(sample, weight)
        return [change(first) if sample.id == "0.0" else first, *rest]

    monkeypatch.setattr(policy_batch, "_sequences", spoiled)


def reordered(*places):
    return lambda sequence: dataclasses.replace(sequence, tokens=sequence.tokens[list(places)])


def test_turns_epochs_and_an_unscored_episode_are_clean():
    record = witness(epochs=2, mini_batches=2)
    assert [visit.sample for visit in record.visits].count("0.0") == 4
    assert record.skipped == {"0.2": "zero advantage", "0.3": NO_VERDICT}
    assert problems(record) == []


@pytest.mark.parametrize(
    "change, finding",
    [
        (reordered(1, 1, 2, 3, 4, 5, 6, 7), "after another prompt"),
        (reordered(0, 1, 2, 3, 4, 6, 5, 7), "other replies of the environment"),
        (lambda s: dataclasses.replace(s, spans=[(3, 6)], tokens=s.tokens[:6]), "other positions or tokens"),
        (lambda s: dataclasses.replace(s, advantages=s.advantages * 0), "got no gradient"),
        (lambda s: dataclasses.replace(s, weight=0.0), "got no gradient"),
    ],
)
def test_a_sequence_that_changed_on_its_way_fails(monkeypatch, change, finding):
    spoil(monkeypatch, change)
    (problem,) = problems(witness())
    assert problem.startswith("sample 0.0 ") and finding in problem


def test_a_sequence_that_attends_to_its_neighbour_fails(monkeypatch):
    run = ShardedModel.run

    def leaky(self, work, temperature):
        work.pack.reach[:] = len(work.pack.reach)
        return run(self, work, temperature)

    monkeypatch.setattr(ShardedModel, "run", leaky)
    assert any("after another prompt" in problem for problem in problems(witness()))


@pytest.mark.parametrize("loss", [{"rho_mask_low": 0.9}, {"old_from_sampler": True}])
def test_a_mask_or_clipping_explains_a_missing_gradient(loss):
    record = witness(loss=PolicyLossConfig(**loss))
    assert any(visit.mass == 0 for visit in record.visits)
    assert problems(record) == []


def test_a_users_advantage_is_held_to_its_own_record():
    record = witness(advantages=lambda rewards: [max(0.0, reward - 0.75) for reward in rewards])
    assert record.skipped["0.1"] == "zero advantage" and problems(record) == []
    record.advantaged_tokens["0.1"] = 2
    assert problems(record) == ["sample 0.1 was skipped for zero advantage, but had one"]


def test_a_users_loss_may_pass_over_some_samples_but_not_all():
    def above(logprobs, entropy, inputs, least):
        return -logprobs * (inputs["advantages"] > least), {}

    assert problems(witness(loss=PolicyLossConfig(above, settings={"least": 0}))) == []
    (problem,) = problems(witness(loss=PolicyLossConfig(above, settings={"least": 9})))
    assert "no gradient at all" in problem


def test_format_1_is_held_to_what_it_recorded(tmp_path):
    write_witness_record(tmp_path / "record", witness())
    new = json.loads((tmp_path / "record").read_text())
    old = {name: new[name] for name in ("epochs", "witnessed", "step_skipped", "skipped", "abandoned", "culprits")}
    visits = [{name: v[name] for name in ("sample", "tokens", "mass", "checksum", "rank")} for v in new["visits"]]
    for kept, count in [(visits, 0), (visits[1:], 1)]:
        (tmp_path / "record").write_text(json.dumps(old | {"format": 1, "visits": kept}))
        assert len(problems(read_witness_record(tmp_path / "record"))) == count

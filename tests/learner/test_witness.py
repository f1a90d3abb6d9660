import dataclasses

import pytest
import torch

from olmo_rl.learner import sharded
from olmo_rl.nn.packing import Pack, Packing
from olmo_rl.store.checksum import token_checksum
from tests.learner.helpers import assert_same, make_data, make_learner, snapshot, train

DATA = make_data()


def checksum(datum):
    first = datum.first_target
    return token_checksum(range(first, len(datum.model_input)), datum.loss_fn_inputs["target_tokens"][first:])


def visits(data=DATA, **settings):
    learner = make_learner(pack_tokens=100, **settings)
    learner.forward(data)
    learner.forward_backward(data, "cross_entropy")
    return sorted(learner.optim_step().visits, key=lambda visit: visit.sample)


@pytest.mark.parametrize("share", [True, False])
def test_each_sample_is_seen_once_with_its_tokens_mass_and_checksum(share):
    first = DATA[0].loss_fn_inputs
    twin = dataclasses.replace(DATA[0], id="twin", loss_fn_inputs={**first, "weights": [0] * len(first["weights"])})
    data = [*DATA, twin, dataclasses.replace(DATA[1], id=None)]
    for visit, datum in zip(visits(data, shared_prefix=share), data[:-1], strict=True):
        weights = datum.loss_fn_inputs["weights"][datum.first_target :]
        assert (visit.sample, visit.tokens, visit.checksum) == (datum.id, len(weights), checksum(datum))
        assert visit.mass == pytest.approx(sum(map(abs, weights)))


def test_the_record_comes_from_the_backward_pass(monkeypatch):
    calls, backward = [], torch.Tensor.backward

    def drop_the_first(tensor):
        if calls:
            backward(tensor)
        calls.append(tensor)

    monkeypatch.setattr(torch.Tensor, "backward", drop_the_first)
    assert 0 < len(visits()) < len(DATA)


def test_a_doubled_sample_is_seen_twice(monkeypatch):
    plan = Packing.plan
    monkeypatch.setattr(Packing, "plan", lambda *args: [[*passes, [4]] for passes in plan(*args)])
    assert [visit.sample for visit in visits()].count("1.1") == 2


def test_a_shifted_mask_changes_the_checksum(monkeypatch):
    def shifted(*args, **kwargs):
        pack = Pack(*args, **kwargs)
        pack.target_rows = pack.target_rows - 1
        return pack

    monkeypatch.setattr(sharded, "Pack", shifted)
    assert all(visit.checksum != checksum(datum) for visit, datum in zip(visits(), DATA, strict=True))


def test_it_changes_no_weight_and_forgets_a_dropped_gradient():
    learner = make_learner()
    learner.forward_backward(DATA, "cross_entropy")
    learner.zero_grads()
    assert not learner.optim_step().visits and not visits(witness=False)
    assert_same(snapshot(train(learner)), snapshot(train(make_learner(witness=False))))

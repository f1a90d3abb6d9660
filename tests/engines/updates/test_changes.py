from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.engines.updates import parcels
from olmo_rl.engines.updates.changes import apply_changes, checksum
from olmo_rl.engines.updates.mirror import Mirror


def weights_of(tensors):
    return SimpleNamespace(shapes={name: tuple(t.shape) for name, t in tensors.items()}, tensors=tensors.items)


def bits(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


def send(changes, model):
    """Through parcels, into a dictionary of tensors. Returns the names that failed their checksum."""

    def read(bucket):
        for name, tensor in bucket:
            tensor.copy_(model[name])

    def write(bucket):
        model.update({name: tensor.clone() for name, tensor in bucket})

    wrong = []
    for parcel in parcels.pack(changes):
        wrong += apply_changes(parcels.unpack(parcel), read, write, torch.device("cpu"))
    return wrong


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=2), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.lists(st.sampled_from([0, 0.01, 0.3, 0.7, 1]), min_size=1, max_size=3),
    st.sampled_from([1, 500, 2**27]),
)
def test_any_series_of_updates_leaves_the_learners_bits_and_never_sends_more_than_the_model(
    shapes, dtype, shares, size
):
    generator = torch.Generator().manual_seed(0)
    odd_values = torch.tensor([0.0, -0.0, float("nan"), float("inf"), 1e-40, -2.5])
    learner = {str(index): torch.randn(shape, generator=generator) for index, shape in enumerate(shapes)}
    mirror, engine = Mirror(dtype), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parcels, "PARCEL_BYTES", size)
        for share in [1, *shares]:
            for tensor in learner.values():
                chosen = torch.rand(tensor.shape, generator=generator) < share
                tensor[chosen] = odd_values[torch.randint(6, [int(chosen.sum())], generator=generator)]
            changes = mirror.update(weights_of(learner))
            assert sum(change.size for change in changes) <= (mirror.size if share else 0)
            newcomer = {}
            assert not send(changes, engine) and not send(mirror.whole_model(), newcomer)
            for name, tensor in learner.items():
                assert bits(engine[name]) == bits(newcomer[name]) == bits(tensor.to(dtype))


def test_a_changed_value_costs_three_bytes_in_bfloat16_and_a_wrong_base_is_found():
    learner, mirror, engine = {"w": torch.ones(100, 255)}, Mirror(torch.bfloat16), {}
    send(mirror.update(weights_of(learner)), engine)
    learner["w"][3] = 2  # A whole block.
    learner["w"][50, 7] = 1.001  # Lost in rounding.
    (change,) = mirror.update(weights_of(learner))
    assert change.size == 255 * 3 + 100
    engine["w"][99, 0] = 0
    assert send([change], engine) == ["w"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_notices_values_that_moved_or_changed_sign(dtype):
    tensor = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    others = [tensor.T.contiguous(), tensor.roll(1, 0), tensor.roll(1, 1), -tensor, torch.zeros_like(tensor)]
    assert len({checksum(one) for one in [tensor, tensor.clone(), *others]}) == 6

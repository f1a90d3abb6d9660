import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.distributed import buckets as module
from olmo_rl.distributed.buckets import buckets, fan_out
from olmo_rl.errors import UsageError


def weights_of(tensors, shapes=None):
    return SimpleNamespace(shapes=shapes or {name: t.shape for name, t in tensors}, tensors=lambda: iter(tensors))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 30), max_size=12))
def test_buckets_keep_order_and_pass_the_limit_by_one_tensor_at_most(sizes):
    tensors = [(str(index), torch.full((2, size), float(index)).T) for index, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "BUCKET_ELEMENTS", 40)
        made = list(buckets(weights_of(tensors), torch.bfloat16))
    assert all(sum(tensor.numel() for _, tensor in bucket[:-1]) < 40 for bucket in made)
    for (name, tensor), (given_name, original) in zip(sum(made, []), tensors, strict=True):
        assert name == given_name and tensor.is_contiguous() and torch.equal(tensor, original.bfloat16())


@pytest.mark.parametrize(
    ("names", "message"), [("a", "b is missing"), ("aab", "a came twice"), ("abc", "c came twice, or unannounced")]
)
def test_receivers_never_see_a_clean_end_of_weights_that_are_not_whole(names, message):
    ended = []
    weights = weights_of([(name, torch.zeros(1)) for name in names], {"a": (1,), "b": (1,)})
    with pytest.raises(UsageError, match=message):
        fan_out(weights, [lambda feed: ended.append(list(feed.tensors()))], dtype=None, patience=lambda: 60)
    assert not ended


def test_a_slow_receiver_holds_back_the_gathering(monkeypatch):
    monkeypatch.setattr(module, "BUCKET_ELEMENTS", 1)
    storages, alive = [], []

    def tensors():
        for index in range(30):
            tensor = torch.zeros(1)
            storages.append(weakref.ref(tensor.untyped_storage()))
            alive.append(sum(storage() is not None for storage in storages))
            yield str(index), tensor

    def slow(feed):
        for _ in feed.tensors():
            threading.Event().wait(0.002)

    weights = SimpleNamespace(shapes={str(index): (1,) for index in range(30)}, tensors=tensors)
    assert fan_out(weights, [slow, slow], dtype=None, patience=lambda: 60) == [None, None]
    assert 2 <= max(alive) <= 4

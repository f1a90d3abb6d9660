import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.distributed.messages import decode, encode
from olmo_rl.types import Turn

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS | st.sets(st.tuples(st.integers(), st.text())),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner),
    max_leaves=8,
)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(VALUES)
def test_plain_values_arrive_equal(value):
    assert decode(encode(value)) == value


def test_arrays_keep_their_type_shape_and_bits():
    arrays = [np.array([True]), np.zeros(0, np.int32), np.float32([math.nan, 0.1]), np.arange(6).reshape(2, 3).T]
    for sent, found in zip(arrays, decode(encode({"array": arrays}))["array"], strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert found.flags.aligned and found.flags.writeable


@pytest.mark.parametrize("value", [Turn(1), ValueError(), np.array([None])])
def test_objects_are_refused(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([value])

"""The private names of torch that this layer needs."""

from typing import Any

import torch._dynamo
import torch._functorch.config
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

__all__ = [
    "NEEDS_REAL_TENSORS",
    "FakeStore",
    "FakeTensor",
    "FakeTensorMode",
    "compiler_settings_restored",
    "forget_compiled_code",
    "unset_fake_temporarily",
]

NEEDS_REAL_TENSORS = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)
"""What an operator raises that reads values, or has no rule for its result's shape."""


def compiler_settings_restored() -> Any:
    """A context that undoes the activation budget, which OLMo-core sets for the whole process."""
    return torch._functorch.config.patch(activation_memory_budget=1.0, enable_autograd_cache=False)


def forget_compiled_code() -> None:
    torch._dynamo.reset()

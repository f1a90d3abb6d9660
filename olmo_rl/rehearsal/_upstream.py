"""The private names of torch that this layer needs."""

from typing import Any

import torch._dynamo
import torch._functorch.config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

__all__ = ["FakeStore", "FakeTensor", "FakeTensorMode", "compiler_settings_restored", "forget_compiled_code"]


def compiler_settings_restored() -> Any:
    """A context that undoes the activation budget, which OLMo-core sets for the whole process."""
    return torch._functorch.config.patch(activation_memory_budget=1.0, enable_autograd_cache=False)


def forget_compiled_code() -> None:
    torch._dynamo.reset()

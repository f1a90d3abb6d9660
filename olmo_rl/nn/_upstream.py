"""The private names of torch that this layer needs."""

import logging

import torch._functorch.config
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"
"""What activation checkpointing adds to the name of everything that it wraps."""


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside an activation-checkpointing wrapper, or the module itself."""
    return getattr(module, CHECKPOINT_WRAPPER) if isinstance(module, ActivationWrapper) else module


def let_the_budget_ignore_meshes() -> None:
    """An activation budget refuses objects of unknown size. Ours are meshes and groups, which hold no tensor."""
    torch._functorch.config.unsafe_treat_script_objects_as_zero_size = True


def hush_checkpoint_policy_warning() -> None:
    """The compiler warns of in-place operations in every region that has a policy. Attention's has none."""
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)

"""The private names of torch that this layer needs."""

from datetime import timedelta

import torch
import torch.distributed as dist


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """How long a collective of this group waits."""
    return group._get_backend(device).options._timeout  # type: ignore[attr-defined]

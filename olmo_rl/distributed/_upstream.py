"""The private names of other packages that this layer uses."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A group apart from the default one. The public constructor cannot be told which address to listen on."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)  # type: ignore[arg-type]

"""Ulysses context parallelism: each rank has a run of a pack's rows, and for attention all rows of some heads.

See Jacobs et al., 2023, "DeepSpeed Ulysses". OLMo-core's own form lives inside backends that packs do not use.
"""

import warnings

from olmo_core.distributed.parallel.context_parallel import all_to_all_single_cp2hp, all_to_all_single_hp2cp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

# OLMo-core's exchange calls this.
warnings.filterwarnings("ignore", "torch.distributed.nn.functional.all_to_all_single is deprecated")


def own_rows(count: int, mesh: DeviceMesh | None) -> slice:
    """This rank's part of a pack of `count` rows."""
    if mesh is None:
        return slice(0, count)
    each, rank = count // mesh.size(), mesh.get_local_rank()
    return slice(rank * each, (rank + 1) * each)


def split_by_heads(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """From (1, own rows, all heads, features) to (1, all rows, own heads, features)."""
    return all_to_all_single_cp2hp(tensor.contiguous(), group)


def split_by_rows(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The way back."""
    return all_to_all_single_hp2cp(tensor.contiguous(), group).contiguous()

"""The links that need no model: the driver, kernels, a collective, and the save folder."""

import os
import shutil
import socket
import tempfile
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.driver import check_driver
from olmo_rl.errors import RunError
from olmo_rl.run.process import join_ranks
from olmo_rl.store.files import lock_folder, write_atomically

GIB = 2**30
_SHARING_SECONDS = 30.0
"""How long a file that one node wrote may take to show on another."""


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise RunError(f"This machine has {torch.cuda.device_count()} GPU(s), too few for its learners. Start fewer.")
    return torch.device("cuda", index)


def try_driver() -> str:
    check_driver(int(os.environ.get("BEAKER_ASSIGNED_GPU_COUNT", 0)))
    device = _own_device()
    if device.type == "cpu":
        return f"PyTorch {torch.__version__}, on the CPU: there is no GPU."
    memory = torch.cuda.get_device_properties(device).total_memory / GIB
    kind = torch.cuda.get_device_name(device)
    return f"PyTorch {torch.__version__}, on {torch.cuda.device_count()} x {kind} of {memory:.0f} GiB."


def try_kernels(dtype: torch.dtype) -> str:
    """A product and its gradient, against float64 on the CPU."""
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).to(dtype)

    def gradient(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        left = left.detach().requires_grad_()
        return torch.autograd.grad((left @ right).square().sum(), left)[0].cpu().double()

    device = _own_device()
    found, expected = gradient(left.to(device), right.to(device)), gradient(left.double(), right.double())
    error = float((found - expected).norm() / expected.norm())
    if not error < max(1e-3, 4 * torch.finfo(dtype).eps):
        raise RunError(f"A matrix product on {device} is off by {error:.1%}. Avoid this machine, and report it.")
    return f"A product and its gradient in {str(dtype).removeprefix('torch.')} are right to {error:.0e}."


def try_collective() -> str:
    rank = join_ranks()
    if not dist.is_initialized():
        return "One process needs none. Under torchrun, this tries the learners' group."
    world, device = dist.get_world_size(), _own_device()
    values = torch.full((2**22,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if not bool((values == world * (world + 1) / 2).all()):
        raise RunError(f"A sum over {world} ranks came out wrong. Set NCCL_DEBUG=INFO to see which network it used.")
    return f"{world} rank(s) summed {values.nbytes >> 20} MiB over {'NCCL' if device.type == 'cuda' else 'gloo'}."


def try_save_folder(folder: Path, checkpoint_bytes: int) -> str:
    """It can be written and locked, every rank sees it, and it has room. A run that is in it is not disturbed."""
    control = ControlGroup()
    rank = control.rank
    # A folder that does not exist yet would be made in its nearest parent.
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    probe = nearest / control.broadcast(f".doctor-{uuid.uuid4().hex}")
    try:
        if rank == 0:
            lock_folder(probe, "check", "--save-folder").release()
            write_atomically(probe / "shared", b"")
        if dist.is_initialized():
            dist.barrier()
            _write_beside(probe / "shared")
            dist.barrier()
    finally:
        if rank == 0:
            shutil.rmtree(probe, ignore_errors=True)
    free = shutil.disk_usage(nearest).free
    room = f"{free / GIB:,.1f} GiB free, and a checkpoint takes {checkpoint_bytes / GIB:,.1f}"
    if free < 2 * checkpoint_bytes:  # The last one stays until the next is whole.
        raise RunError(f"{folder} has {room}. Make room for two, or choose another --save-folder.")
    return f"{folder} has {room}."


def _write_beside(first_ranks_file: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not first_ranks_file.exists():
        if time.monotonic() > deadline:
            raise RunError(f"{socket.gethostname()} does not see what rank 0 writes. Give a shared --save-folder.")
        time.sleep(0.2)
    tempfile.TemporaryFile(dir=first_ranks_file.parent).close()

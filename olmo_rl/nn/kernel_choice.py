"""Choosing the attention kernel by trying it. That a package imports says nothing of whether it runs on this GPU."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from olmo_core.nn.rope import RotaryEmbedding
from torch import Tensor

from olmo_rl.errors import UsageError
from olmo_rl.nn.block_attention import attend_in_blocks
from olmo_rl.nn.families.base import Architecture
from olmo_rl.nn.flash_attention import attend_keeping_keys_once
from olmo_rl.nn.norms import Float32Norm
from olmo_rl.nn.pack_view import Kernel, PackView
from olmo_rl.nn.packing import Pack

log = logging.getLogger(__name__)

AttentionChoice = Literal["auto", "flash_4", "flash_3", "flash_2", "torch", "blocks"]
_TOLERANCE = 0.05
"""Of a result's norm. Rounding to bfloat16 gives a tenth of this, and a wrong mask several times as much."""


def choose_kernel(choice: AttentionChoice, model: Architecture, device: torch.device, *, flash: bool) -> Kernel:
    """The named kernel, if it works; for `auto`, the fastest that does. Without `flash`, `auto` is `blocks`."""
    if choice == "blocks" or (choice == "auto" and not flash):
        return "blocks"
    sizes = (model.heads, model.key_heads, model.head_size)
    if choice != "auto":
        if fault := _attention_fault(choice, *sizes, device):
            raise UsageError(f"The attention kernel {choice} does not work here ({fault}). Set attention=auto.")
        log.info(f"Attention kernel: {choice}, as set.")
        return choice

    passed_over = ""
    for kernel in _candidates(device):
        fault = _attention_fault(kernel, *sizes, device)
        if fault is None:
            log.info(f"Attention kernel: {kernel}.{passed_over}")
            return kernel
        passed_over += f" {kernel} does not work ({fault})."
    log.warning(f"No flash attention works on this GPU, so training uses the much slower `blocks`.{passed_over}")
    return "blocks"


def _candidates(device: torch.device) -> list[Kernel]:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    made_for: dict[int, list[Kernel]] = {9: ["flash_3"], 10: ["flash_4"]}
    return [*made_for.get(generation, []), "flash_2", "torch"]


@functools.cache
def _attention_fault(kernel: Kernel, heads: int, key_heads: int, head_size: int, device: torch.device) -> str | None:
    """Tries two sequences that share a prefix, with a window and without."""
    first, second = np.arange(40), np.concatenate([np.arange(24), np.arange(100, 109)])
    pack, rope, scale = Pack([first, second], [0, 0]), RotaryEmbedding(head_size=head_size), head_size**-0.5
    shapes = [(len(pack.tokens), count, head_size) for count in (heads, key_heads, key_heads)]
    for window in (None, 8):
        view, plain_view = PackView(pack, rope, window, kernel, device), PackView(pack, rope, window, "blocks", device)
        tried = functools.partial(attend_keeping_keys_once, view=view, scale=scale)
        plain = functools.partial(attend_in_blocks, view=plain_view, scale=scale)
        if fault := _fault(tried, plain, shapes, device):
            return fault
    return None


@functools.cache
def fused_norm_works(width: int, device: torch.device) -> bool:
    """Whether flash-attn 2's Triton norm runs here."""
    fused = Float32Norm(size=width, bias=False, one_plus_weight=False, fused=True).to(device)
    plain = Float32Norm(size=width, bias=False, one_plus_weight=False, fused=False).to(device)
    fault = _fault(fused, plain, [(8, width)], device)
    log.info("Norms: fused." if fault is None else f"Norms: not fused ({fault}).")
    return fault is None


def _fault(
    tried: Callable[..., Tensor], plain: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]], device: torch.device
) -> str | None:
    """What goes wrong when `tried` runs forward and backward on random inputs, where it should agree with `plain`."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device, torch.bfloat16).requires_grad_() for shape in shapes]
    slope = torch.randn(shapes[0], generator=generator).to(device, torch.bfloat16)

    @torch.enable_grad()
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        output = function(*inputs).view(shapes[0])
        # The copy to the CPU waits for the kernel, so that its failure is raised here.
        return [tensor.detach().float().cpu() for tensor in (output, *torch.autograd.grad(output, inputs, slope))]

    try:
        found = results(tried)
    except Exception as error:  # A kernel that was built for something else fails in any way at all.
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
    for value, expected in zip(found, results(plain), strict=True):
        if not (value - expected).norm() <= _TOLERANCE * expected.norm():
            return "its results are wrong"
    return None

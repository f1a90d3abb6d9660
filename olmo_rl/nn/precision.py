"""The compute precision that suits the hardware. Master weights are float32 whatever it is."""

from typing import Literal

import torch

from olmo_rl.errors import UsageError, suggest

Precision = Literal["auto", "float32", "bfloat16"]


def compute_dtype(choice: Precision) -> torch.dtype:
    """`auto` is bfloat16 only where instructions for it exist: emulated, it is slower than float32."""
    if choice == "auto":
        return torch.bfloat16 if _has_bfloat16_instructions() else torch.float32
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    if choice not in dtypes:
        raise UsageError(f"Unknown precision '{choice}'. {suggest(str(choice), ['auto', *dtypes])}")
    return dtypes[choice]


def cast_once(x: torch.Tensor) -> torch.Tensor:
    """Autocast would round `x` anew for each projection that reads it, and keep every copy for the backward pass."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def float32_product(x: torch.Tensor, weight: torch.Tensor, *, on_gpu: bool) -> torch.Tensor:
    """`x @ weight.T`, not rounded to the precision of its factors. A GPU needs no wider copy of them."""
    if on_gpu and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def _has_bfloat16_instructions() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))

"""RMS norms that round as each family's do, whether their weights are stored in float32 or in the compute precision."""

from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.nn.layer_norm import LayerNorm, LayerNormConfig, QwenRMSNorm, RMSNorm
from torch import Tensor

from olmo_rl.nn.families.base import NormStyle


@dataclass
class NormConfig(LayerNormConfig):
    style: NormStyle = "round_first"
    fused: bool = False
    """Use the Triton kernel of flash-attn 2."""

    def build(self, size: int, init_device: str = "cpu", weight_shape: Any = None) -> LayerNorm:
        assert self.eps is not None
        options: dict[str, Any] = {"size": size, "eps": self.eps, "bias": False, "init_device": init_device}
        if self.style == "round_first" and not self.fused:
            return QwenRMSNorm(**options)
        return Float32Norm(one_plus_weight=self.style == "one_plus_weight", fused=self.fused, **options)


class Float32Norm(RMSNorm):
    """Applies its weight in float32, and rounds once at the end."""

    def __init__(self, *, one_plus_weight: bool, fused: bool, **options: Any):
        super().__init__(**options)
        self.one_plus_weight, self.fused = one_plus_weight, fused

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            # FSDP and the engines hold the weight in the precision of x, so one process rounds it too.
            weight = self.weight.to(x.dtype).float()
            if self.one_plus_weight:
                weight = 1 + weight
            wide = x.float()
            if self.fused:
                from flash_attn.ops.triton.layer_norm import rms_norm_fn

                return rms_norm_fn(wide, weight, None, eps=self.eps).to(x.dtype)
            variance = wide.pow(2).mean(-1, keepdim=True)
            return (weight * (wide * torch.rsqrt(variance + self.eps))).to(x.dtype)

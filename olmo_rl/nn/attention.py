"""OLMo-core's attention layer, taught to attend inside a pack."""

from dataclasses import dataclass
from typing import Any

import torch
from olmo_core.nn.attention import Attention, AttentionBackendName, AttentionConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from olmo_rl.nn.block_attention import attend_in_blocks
from olmo_rl.nn.context_parallel import split_by_heads, split_by_rows
from olmo_rl.nn.flash_attention import attend_keeping_keys_once, attend_with_flash
from olmo_rl.nn.pack_view import PackView
from olmo_rl.nn.precision import cast_once


@dataclass
class PackedAttentionConfig(AttentionConfig):
    output_bias: bool = False
    """`bias` is that of the queries, keys and values alone."""
    scale: float | None = None
    """Multiplies the scores."""

    def build(
        self, d_model: int, *, layer_idx: int, n_layers: int, init_device: str = "cpu", cache: Any = None
    ) -> "PackedAttention":
        window = None if self.sliding_window is None else self.sliding_window.get_window_size(layer_idx, n_layers)
        attention = PackedAttention(
            d_model=d_model,
            n_heads=self.n_heads,
            n_kv_heads=self.n_kv_heads,
            head_dim=self.head_dim,
            bias=bool(self.bias),
            rope=self.rope,
            qk_norm=self.qk_norm,
            use_head_qk_norm=bool(self.use_head_qk_norm),
            softmax_scale=self.scale,
            window_size=window,
            backend=AttentionBackendName.torch,  # For inputs that are no pack. A pack's view names its own kernel.
            init_device=init_device,
            cache=cache,
        )
        if not self.output_bias:
            attention.w_out.bias = None  # type: ignore[assignment]
        return attention


class PackedAttention(Attention):
    """With a `view` it attends inside that pack. Without one it is the stock layer."""

    checkpointed = False
    """Activation checkpointing wraps this layer, so nothing that it saves outlives its block."""
    cp_group: ProcessGroup | None = None
    """The ranks that have the pack's other rows."""

    def forward(self, x: Tensor, *args: Any, view: PackView | None = None, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if view is None:
            return super().forward(x, *args, **kwargs)
        # `local_k_slice` says which keys to use, and goes to `sdpa` untouched.
        return super().forward(cast_once(x), pos_sin=view.sin, pos_cos=view.cos, local_k_slice=view)  # type: ignore[arg-type]

    def sdpa(self, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:  # type: ignore[override]
        view = kwargs.get("local_k_slice")
        if not isinstance(view, PackView):
            return super().sdpa(q, k, v, **kwargs)
        if view.kernel == "blocks":
            attend = attend_in_blocks
        elif torch.is_grad_enabled() and not self.checkpointed:
            attend = attend_keeping_keys_once
        else:
            attend = attend_with_flash
        if self.cp_group is not None:
            q, k, v = (split_by_heads(tensor, self.cp_group) for tensor in (q, k, v))
        mixed = attend(q[0], k[0], v[0], view, self.backend.scale or self.head_dim**-0.5)[None]
        return mixed if self.cp_group is None else split_by_rows(mixed, self.cp_group)

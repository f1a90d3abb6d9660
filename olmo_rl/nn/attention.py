"""Attention inside a pack: variable-length flash attention on a GPU, and blocks of rows anywhere else."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from olmo_core.nn.attention import Attention, AttentionBackendName
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from olmo_rl.nn.packing import Pack
from olmo_rl.nn.precision import cast_once

BLOCK_ROWS = 64
MASK_CACHE_ROWS = 4096
"""Masks grow with the square of a pack's length, so a longer pack makes them again in each layer."""


class PackView:
    """What the layers of one kind need to know of a pack. No dataclass, or FSDP would cast the rotary tables."""

    def __init__(self, pack: Pack, attention: Attention, device: torch.device, flash: bool):
        assert attention.rope is not None
        self.window = attention.window_size
        self.flash = flash
        self.positions = pack.positions.to(device)
        tables = attention.rope.get_buffers(int(pack.positions.max()) + 1, device)
        assert tables.pos_sin is not None and tables.pos_cos is not None
        self.sin, self.cos = tables.pos_sin[self.positions], tables.pos_cos[self.positions]
        if flash:
            queries = [length for length, _ in pack.segments]
            keys = [len(path) for _, path in pack.segments]
            self.max_queries, self.max_keys = max(queries), max(keys)
            self.query_bounds = torch.tensor(np.cumsum([0, *queries]), dtype=torch.int32, device=device)
            self.key_bounds = torch.tensor(np.cumsum([0, *keys]), dtype=torch.int32, device=device)
            shares = sum(keys) > sum(queries)
            self.key_rows = (
                torch.from_numpy(np.concatenate([p for _, p in pack.segments])).to(device) if shares else None
            )
        else:
            self.reach = pack.reach.to(device)
            self._blocks = list(self._make_blocks()) if len(self.reach) <= MASK_CACHE_ROWS else None

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each block: its rows, the only rows that they can attend to, and the additive mask between the two."""
        return self._make_blocks() if self._blocks is None else iter(self._blocks)

    def _make_blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for start in range(0, len(self.reach), BLOCK_ROWS):
            end = min(start + BLOCK_ROWS, len(self.reach))
            queries = torch.arange(start, end, device=self.reach.device)[:, None]
            reachable = self.reach[:end] > start
            if self.window is not None:
                reachable &= self.positions[:end] > self.positions[start:end].min() - self.window
            keys = reachable.nonzero()[:, 0]
            visible = (keys <= queries) & (queries < self.reach[keys])
            if self.window is not None:
                visible &= self.positions[queries] - self.positions[keys] < self.window
            yield slice(start, end), keys, torch.where(visible, 0.0, -math.inf)[:, None]


class PackedAttention(Attention):
    """OLMo-core's attention, which also accepts a pack."""

    def forward(self, x: Tensor, *args: Any, view: PackView | None = None, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if view is None:
            return super().forward(x, *args, **kwargs)
        # `local_k_slice` says which keys to use, and goes to `sdpa` untouched.
        return super().forward(cast_once(x), pos_sin=view.sin, pos_cos=view.cos, local_k_slice=view)  # type: ignore[arg-type]

    def sdpa(self, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:  # type: ignore[override]
        view = kwargs.get("local_k_slice")
        if not isinstance(view, PackView):
            return super().sdpa(q, k, v, **kwargs)
        # Under autocast, a float32 norm weight leaves queries and keys wider than values.
        q, k = q.to(v.dtype), k.to(v.dtype)
        if not view.flash:
            return _attend_in_blocks(q[0], k[0], v[0], view)[None]
        if view.key_rows is not None:
            k, v = k[:, view.key_rows], v[:, view.key_rows]
        # Both kernels align the causal mask with a segment's last key, which makes the keys before it a prefix.
        if type(self.backend) is not AttentionBackendName.torch.get_class():
            return self.backend(
                (q, k, v),
                cu_doc_lens_q=view.query_bounds,
                cu_doc_lens_k=view.key_bounds,
                max_doc_len_q=view.max_queries,
                max_doc_len_k=view.max_keys,
            )
        window = (-1 if view.window is None else view.window - 1, 0)
        bounds = (view.query_bounds, view.key_bounds, view.max_queries, view.max_keys)
        return varlen_attn(q[0], k[0], v[0], *bounds, window_size=window, enable_gqa=True)[None]  # type: ignore[call-overload]


@functools.cache
def flash_backend() -> AttentionBackendName:
    """OLMo-core's best flash attention here. `torch` means none: torch's own variable-length kernel then serves."""
    candidates = {9: [AttentionBackendName.flash_3], 10: [AttentionBackendName.flash_4]}
    for backend in [*candidates.get(torch.cuda.get_device_capability()[0], []), AttentionBackendName.flash_2]:
        try:
            backend.assert_supported()
        except RuntimeError:
            continue
        return backend
    return AttentionBackendName.torch


class _BlockAttention(torch.autograd.Function):
    """Float32 attention that keeps no scores for the backward pass, so that its memory is linear in the length.

    Queries are laid out as (key head, row, query of that head, feature): one product serves a whole group of heads.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, view: PackView) -> Tensor:
        ctx.view, ctx.scale = view, q.shape[-1] ** -0.5
        ctx.save_for_backward(q, k, v)  # In their own type, which may be half the size.
        q, k, v = q.float() * ctx.scale, k.float(), v.float()
        out = torch.empty_like(q)
        for rows, keys, mask in view.blocks():
            weights = _attention_weights(q[:, rows], k.index_select(1, keys), mask)
            out[:, rows] = torch.bmm(weights, v.index_select(1, keys)).view_as(q[:, rows])
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        q, k, v = (tensor.float() for tensor in ctx.saved_tensors)
        q = q * ctx.scale
        d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows, keys, mask in ctx.view.blocks():
            block_k, d_block = k.index_select(1, keys), d_out[:, rows].flatten(1, 2)
            weights = _attention_weights(q[:, rows], block_k, mask)
            d_v.index_add_(1, keys, torch.bmm(weights.mT, d_block))
            d_scores = torch.bmm(d_block, v.index_select(1, keys).mT).mul_(weights)
            d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
            d_q[:, rows] = torch.bmm(d_scores, block_k).view_as(q[:, rows])
            d_k.index_add_(1, keys, torch.bmm(d_scores.mT, q[:, rows].flatten(1, 2)))
        return d_q.mul_(ctx.scale), d_k, d_v, None


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
    scores = torch.bmm(q.flatten(1, 2), k.mT)
    scores.view(*q.shape[:3], -1).add_(mask)
    return scores.softmax(-1)


@torch.compiler.disable
def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, view: PackView) -> Tensor:
    def by_head(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous()

    with torch.autocast(q.device.type, enabled=False):
        grouped = by_head(q.unflatten(1, (k.shape[1], -1)))
        out = _BlockAttention.apply(grouped, by_head(k), by_head(v), view)
    return out.transpose(0, 1).to(q.dtype).contiguous().view(q.shape)

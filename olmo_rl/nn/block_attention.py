"""Attention inside a pack on any device and in any precision: blocks of rows, each against the keys it can reach."""

from typing import Any

import torch
from torch import Tensor

from olmo_rl.nn.pack_view import PackView


@torch.compiler.disable
def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, view: PackView, scale: float) -> Tensor:
    """The inputs and the result are (row, head, feature)."""

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous()

    with torch.autocast(q.device.type, enabled=False):
        grouped = by_head(q.unflatten(1, (k.shape[1], -1)))
        out = _BlockAttention.apply(grouped, by_head(k), by_head(v), view, scale)
    return out.transpose(0, 1).to(q.dtype).contiguous().view(q.shape)


class _BlockAttention(torch.autograd.Function):
    """Float32 attention that keeps no scores for the backward pass, so that its memory is linear in the length.

    Queries are laid out as (key head, row, query of that head, feature): one product serves a whole group of heads.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, view: PackView, scale: float) -> Tensor:
        ctx.view, ctx.scale = view, scale
        ctx.save_for_backward(q, k, v)  # In their own type, which may be half the size.
        q, k, v = q.float() * ctx.scale, k.float(), v.float()
        out = torch.empty_like(q)
        for rows, keys, mask in view.blocks():
            weights = _attention_weights(q[:, rows], k.index_select(1, keys), mask)
            out[:, rows] = torch.bmm(weights, v.index_select(1, keys)).view_as(q[:, rows])
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:  # type: ignore[override]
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
        return d_q.mul_(ctx.scale), d_k, d_v, None, None


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
    scores = torch.bmm(q.flatten(1, 2), k.mT)
    scores.view(*q.shape[:3], -1).add_(mask)
    return scores.softmax(-1)

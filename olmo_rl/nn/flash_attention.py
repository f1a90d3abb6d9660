"""Attention inside a pack by a variable-length flash kernel."""

import functools
from typing import Any

from olmo_core.nn.attention import flash_attn_api
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from olmo_rl.nn.pack_view import PackView

_PACKAGES = {
    "flash_2": flash_attn_api.dispatch_flash_attn,
    "flash_3": flash_attn_api.dispatch_flash_attn_3,
    "flash_4": flash_attn_api.dispatch_flash_attn_4,
}


def attend_with_flash(q: Tensor, k: Tensor, v: Tensor, view: PackView, scale: float) -> Tensor:
    """The inputs and the result are (row, head, feature)."""
    if view.key_rows is not None:
        k, v = k[view.key_rows], v[view.key_rows]
    # Every kernel aligns the causal mask with a segment's last key, which makes the keys before it a prefix.
    if view.kernel == "torch":
        bounds = (view.query_bounds, view.key_bounds, view.max_queries, view.max_keys)
        window = (-1 if view.window is None else view.window - 1, 0)
        return varlen_attn(q, k, v, *bounds, scale=scale, window_size=window, enable_gqa=True)  # type: ignore[return-value]
    return _PACKAGES[view.kernel](
        q[None],
        k[None],
        v[None],
        cu_seqlens_q=view.query_bounds,
        cu_seqlens_k=view.key_bounds,
        max_seqlen_q=view.max_queries,
        max_seqlen_k=view.max_keys,
        softmax_scale=scale,
        causal=True,
        window_size=(-1, -1) if view.window is None else (view.window - 1, 0),
    )


def attend_keeping_keys_once(q: Tensor, k: Tensor, v: Tensor, view: PackView, scale: float) -> Tensor:
    """As `attend_with_flash`, but the backward pass copies the shared keys again, and never repeats the kernel.

    The compiler obeys the same policy. Under an activation budget it would otherwise take the kernel for cheap.
    """
    # flash-attn 4 is no torch operator, so the policy cannot keep its result. Repeating it pays only for many copies.
    if view.kernel == "flash_4" and (view.key_rows is None or len(view.key_rows) < 2 * len(k)):
        return attend_with_flash(q, k, v, view, scale)
    return checkpoint(
        attend_with_flash, q, k, v, view, scale, use_reentrant=False, preserve_rng_state=False, context_fn=_CONTEXTS
    )


def _keep_only_the_kernel(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_kernel = operator.namespace.startswith(("torch_attn", "flash_attn"))
    return CheckpointPolicy.MUST_SAVE if is_kernel else CheckpointPolicy.MUST_RECOMPUTE


_CONTEXTS = functools.partial(create_selective_checkpoint_contexts, _keep_only_the_kernel)

"""CPU kernels for torch's own flash-attention operators, so that the GPU's path runs and compiles without a GPU."""

import functools

import torch
import torch.nn.attention.varlen

CALLS = []
"""The number of keys in each forward call."""


def flash_rule(q, k, v, query_bounds, key_bounds, max_queries, max_keys, window, scale):
    """Flash attention's variable-length rule: each segment's causal mask is aligned with its last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (max_queries, max_keys)
    assert query_bounds.diff().min() > 0
    parts = []
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    for own_q, own_k, own_v in zip(q.float().split(queries), k.float().split(keys), v.float().split(keys), strict=True):
        distance = torch.arange(len(own_k) - len(own_q), len(own_k))[:, None] - torch.arange(len(own_k))
        visible = (distance >= 0) & ((distance <= window[0]) | (window[0] < 0))
        scores = torch.einsum("qhd,khd->hqk", own_q, own_k).mul(scale).masked_fill(~visible, -torch.inf)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), own_v))
    return torch.cat(parts).to(q.dtype).contiguous()


def _forward(q, k, v, cu_q, cu_k, max_q, max_k, is_causal=False, scale=None, window_size=None, *_):
    assert window_size[1] == 0, "torch's kernel is causal only with a right window of 0"
    CALLS.append(len(k))
    out = flash_rule(q, k, v, cu_q, cu_k, max_q, max_k, window_size, scale)
    return out, torch.zeros(q.shape[1], len(q)), torch.zeros(2, dtype=torch.uint64)


def _backward(d_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, is_causal, rng, scale=None, window_size=None):
    def attend(q, k, v):
        return flash_rule(q, k, v, cu_q, cu_k, max_q, max_k, window_size, scale)

    # A kernel runs below autograd.
    include, exclude = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined),
    )
    with torch._C._ForceDispatchKeyGuard(include, exclude), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        return tuple(grad.contiguous() for grad in torch.autograd.grad(attend(*inputs), inputs, d_out))


@functools.cache
def install():
    torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", _forward)
    torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu", _backward)

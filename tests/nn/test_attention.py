"""The GPU path's indices are checked here against the kernels' documented rule; the kernels need a GPU."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from olmo_core.nn.attention import Attention, FlashAttention2Backend
from olmo_core.train.train_module import TransformerActivationCheckpointingConfig
from torch.nn.attention.varlen import varlen_attn

from olmo_rl.nn import attention
from olmo_rl.nn.tiny import TINY_MODELS
from tests.learner.helpers import (
    assert_close,
    assert_near_gradients,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    step_gradients,
)


def flash_rule(q, k, v, query_bounds, key_bounds, max_queries, max_keys, window):
    """Flash attention's variable-length rule: each segment's causal mask is aligned with its last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window[1] in (0, -1)
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (max_queries, max_keys)
    assert query_bounds.diff().min() > 0
    parts = []
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    for segment in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        rows, columns = len(segment[0]), len(segment[1])
        distance = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
        mask = ((distance >= 0) & ((distance <= window[0]) | (window[0] < 0))).to(q.device)
        by_head = (tensor.transpose(0, 1) for tensor in segment)
        parts.append(F.scaled_dot_product_attention(*by_head, attn_mask=mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def torch_kernel(*args, **kwargs):
    inspect.signature(varlen_attn).bind(*args, **kwargs)
    assert kwargs["window_size"][1] == 0, "torch's kernel is causal only with a right window of 0"
    return flash_rule(*args, kwargs["window_size"])


def flash_attn_kernel(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size, **_):
    assert causal
    flat = (tensor.view(-1, *tensor.shape[2:]) for tensor in (q, k, v))
    return flash_rule(*flat, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size)


@pytest.mark.parametrize("name", ["tiny", "tiny-olmo3"])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("library", ["torch", "flash-attn"])
def test_the_gpu_paths_indices_give_the_gradient_of_transformers(name, share, library, monkeypatch):
    learner, data = make_learner(name, shared_prefix=share), make_data(2, 2)
    data += data[:1]
    learner.model.flash = True
    monkeypatch.setattr(attention, "_attend_in_blocks", None)
    if library == "torch":
        monkeypatch.setattr(attention, "varlen_attn", torch_kernel)
    else:
        monkeypatch.setattr("olmo_core.nn.attention.backend.dispatch_flash_attn", flash_attn_kernel)
        for block in learner.model.blocks.values():
            block.attention.backend.__class__ = FlashAttention2Backend
    learner.forward_backward(data, "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients(name, data))


def test_long_packs_keep_no_masks_and_reach_no_other_sequence(monkeypatch):
    monkeypatch.setattr(attention, "MASK_CACHE_ROWS", 0)
    learner, data = make_learner("tiny-olmo3"), make_data(6, 2, longest=100)
    learner.forward_backward(data, "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients("tiny-olmo3", data))

    [work] = learner.policy.passes(learner.policy.read(data, 1.0), learner.packing)
    view = attention.PackView(work.pack, learner.model.blocks["1"].attention, torch.device("cpu"), flash=False)
    longest = max(len(datum.model_input) for datum in data)
    assert max(len(keys) for _, keys, _ in view.blocks()) <= longest + attention.BLOCK_ROWS < len(work.pack.tokens) / 2


def test_olmo_core_hands_the_key_slice_to_sdpa_untouched():
    assert "local_k_slice=local_k_slice" in inspect.getsource(Attention.forward)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"shared_prefix": False}, {"compile_model": True, "ac_config": TransformerActivationCheckpointingConfig()}],
)
def test_flash_attention_matches_transformers(name, settings):
    learner, data = make_learner(name, precision="bfloat16", pack_tokens=300, **settings), make_data(longest=100)
    assert learner.model.flash
    result = learner.forward_backward(data, "cross_entropy")
    with torch.no_grad():
        assert_close(result.logprobs, hf_logprobs(hf_model(name), data), 0.02)
    assert_near_gradients(step_gradients(learner)[0], hf_gradients(name, data))


@pytest.mark.full
@pytest.mark.timeout(900)
def test_compiled_blocks_give_the_same_gradient():
    learner, data = make_learner(pack_tokens=100), make_data()
    learner.model.apply_compile()
    learner.forward_backward(data, "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients("tiny", data))

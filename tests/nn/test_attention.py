"""The flash path runs here through torch's real operators, given CPU kernels that follow their documented rule."""

import inspect

import pytest
import torch
from olmo_core.nn.attention import Attention, flash_attn_api

from olmo_rl.nn import attention, pack_view
from tests.learner.helpers import assert_close, hf_gradients, make_data, make_learner, step_gradients
from tests.nn import flash_on_cpu


class FlashAttnPackage:
    """The one function of flash-attn 2 that a pack needs."""

    @staticmethod
    def flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, *, dropout_p, softmax_scale, causal, window_size):
        assert causal and not dropout_p and window_size[1] in (0, -1)
        return flash_on_cpu.flash_rule(q, k, v, cu_q, cu_k, max_q, max_k, window_size, softmax_scale)


@pytest.mark.parametrize("name", ["tiny", "tiny-olmo3", "tiny-gemma3"])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("kernel", ["torch", "flash_2"])
def test_the_gpu_paths_indices_give_the_gradient_of_transformers(name, share, kernel, monkeypatch):
    flash_on_cpu.install()
    learner, data = make_learner(name, shared_prefix=share), make_data(2, 2)
    data += data[:1]
    learner.model.kernel = kernel
    monkeypatch.setattr(attention, "attend_in_blocks", None)
    monkeypatch.setattr(flash_attn_api, "flash_attn_2", FlashAttnPackage)
    learner.forward_backward(data, "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients(name, data))


def test_long_packs_keep_no_masks_and_reach_no_other_sequence(monkeypatch):
    monkeypatch.setattr(pack_view, "MASK_CACHE_ROWS", 0)
    learner, data = make_learner("tiny-olmo3"), make_data(6, 2, longest=100)
    learner.forward_backward(data, "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients("tiny-olmo3", data))

    [work] = learner.policy.passes(learner.policy.read(data, 1.0), learner.packing)
    view = pack_view.PackView(work.pack, learner.model.blocks["1"].attention.rope, None, "blocks", torch.device("cpu"))
    longest = max(len(datum.model_input) for datum in data)
    assert max(len(keys) for _, keys, _ in view.blocks()) <= longest + pack_view.BLOCK_ROWS < len(work.pack.tokens) / 2


def test_olmo_core_hands_the_key_slice_to_sdpa_untouched():
    assert "local_k_slice=local_k_slice" in inspect.getsource(Attention.forward)

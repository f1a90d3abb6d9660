import math
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_rl.nn import heads, logprobs
from olmo_rl.nn.tiny import VOCAB_SIZE
from olmo_rl.types import Datum
from tests.learner.helpers import assert_close, hf_gradients, hf_model, make_data, make_learner, step_gradients


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", {"cpu": 16 * VOCAB_SIZE})
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", {"cpu": 32 * VOCAB_SIZE})


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in the tensors that pass `counts`."""

    def __init__(self, counts):
        super().__init__()
        self.counts, self.alive, self.peak = counts, weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and self.counts(result):
            self.alive[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


def one_sequence(length):
    tokens = [position % 251 for position in range(length)]
    return [Datum(tokens, {"target_tokens": tokens, "weights": [1.0] * length})]


def test_kept_and_recomputed_chunks_give_the_gradient_and_entropy_of_transformers(small_chunks):
    def weighted(logprobs, entropy, inputs):
        return -logprobs * inputs["weights"], {"entropy": entropy}

    learner, data, reference = make_learner(), make_data(), hf_model("tiny")
    result = learner.forward_backward(data, weighted, temperature=0.1)
    assert_close(step_gradients(learner)[0], hf_gradients("tiny", data, 0.1), 1e-4)
    logits = torch.cat([reference(torch.tensor([d.model_input])).logits[0, d.first_target :] for d in data])
    expected = torch.distributions.Categorical(logits=logits / 0.1).entropy().sum().item()
    assert result.metrics["entropy"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("logprob_share", [1.0, 0.0])
def test_entropy_has_the_gradient_that_transformers_gives_it(small_chunks, logprob_share):
    def with_bonus(logprobs, entropy, inputs):
        return (entropy - logprobs if logprob_share else entropy) * inputs["weights"], {}

    learner, data, reference = make_learner(), make_data(), hf_model("tiny")
    learner.forward_backward(data, with_bonus, temperature=0.1)
    for datum in data:
        logits = reference(torch.tensor([datum.model_input])).logits[0] / 0.1
        choice = torch.distributions.Categorical(logits=logits)
        terms = choice.entropy() - logprob_share * choice.log_prob(torch.tensor(datum.loss_fn_inputs["target_tokens"]))
        (terms * torch.tensor(datum.loss_fn_inputs["weights"]))[datum.first_target :].sum().backward()
    assert_close(step_gradients(learner)[0], {name: p.grad for name, p in reference.named_parameters()}, 1e-4)


def test_the_logits_never_exist_whole(small_chunks):
    with PeakBytes(
        lambda tensor: tensor.ndim == 2 and tensor.shape[1] == VOCAB_SIZE and tensor.is_contiguous()
    ) as seen:
        make_learner().forward_backward(one_sequence(600), "cross_entropy")
    assert 32 <= seen.peak / (4 * VOCAB_SIZE) <= 32 + 3 * 16


def test_memory_grows_linearly_with_length(small_chunks, monkeypatch):
    monkeypatch.setattr("olmo_rl.nn.pack_view.MASK_CACHE_ROWS", 0)
    peaks = []
    for length in (256, 512, 1024):
        learner = make_learner()
        with PeakBytes(lambda tensor: True) as seen:
            learner.forward_backward(one_sequence(length), "cross_entropy")
        peaks.append(seen.peak)
    assert peaks[2] - peaks[1] == pytest.approx(2 * (peaks[1] - peaks[0]), rel=0.1)


def test_temperature_scales_the_logits():
    """Logits [0, ln 2] at temperature 0.5 give the second token ln 0.8."""
    head = heads.LogprobHead(d_model=1, vocab_size=2, bias=False)
    head.norm, head.w_out.weight.data = torch.nn.Identity(), torch.tensor([[0.0], [math.log(2)]])
    output = head(torch.ones(1, 1, 1), rows=np.array([0]), targets=torch.tensor([1]), temperature=0.5)
    assert output.values.item() == pytest.approx(math.log(0.8))

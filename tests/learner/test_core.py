import pytest
import torch

from olmo_rl.nn.tiny import TINY_MODELS
from tests.learner.helpers import (
    assert_close,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    step_gradients,
)


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize("settings", [{}, {"shared_prefix": False, "pack_tokens": 90}])
def test_logprobs_and_gradients_match_transformers(name, settings):
    learner, data = make_learner(name, **settings), make_data()
    result = learner.forward_backward(data, "cross_entropy", temperature=0.7)
    with torch.no_grad():
        assert_close(result.logprobs, hf_logprobs(hf_model(name), data, 0.7))
    assert_close(step_gradients(learner)[0], hf_gradients(name, data, 0.7))

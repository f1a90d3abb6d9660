import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from olmo_rl.engines.embedded.sampler import draw, uniforms


@pytest.mark.parametrize("vocabulary", [3, 256, 2000])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 1e-6])
def test_evenly_spaced_numbers_draw_each_token_in_proportion(vocabulary, top_p):
    logits = torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, 1] = -torch.inf
    temperatures, count = np.array([0.7, 1.5]), 4000
    rows, randoms = np.repeat([0, 1], count), np.tile(np.linspace(0, 1 - 2**-53, count), 2)
    tokens, logprobs = draw(logits.clone(), temperatures, np.full(2, top_p), rows, randoms)
    expected = TopPLogitsWarper(top_p)(None, logits.double() / torch.from_numpy(temperatures)[:, None]).log_softmax(1)
    np.testing.assert_allclose(logprobs, expected[rows, tokens], atol=1e-5)
    assert np.isfinite(logprobs).all()
    for row in (0, 1):
        shares = np.bincount(tokens[rows == row], minlength=vocabulary) / count
        np.testing.assert_allclose(shares, expected[row].exp(), atol=2 / count)


def test_a_temperature_near_zero_is_greedy():
    tokens, logprobs = draw(torch.tensor([[1.0, 3.0, 2.0]]), np.array([1e-300]), np.ones(1), np.array([0]), np.zeros(1))
    assert (tokens[0], logprobs[0]) == (1, 0)


def test_random_numbers_are_uniform_and_unrelated_across_neighbouring_seeds_and_positions():
    seeds, positions = np.divmod(np.arange(200 * 200), 200)
    numbers = uniforms(seeds, positions).reshape(200, 200)
    assert len(np.unique(numbers)) == numbers.size
    assert np.abs(np.sort(numbers, axis=None) - np.linspace(0, 1, numbers.size)).max() < 0.01
    for one, other in [(numbers[1:], numbers[:-1]), (numbers[:, 1:], numbers[:, :-1])]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.02

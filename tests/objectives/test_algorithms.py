"""Published losses and masks, against values worked by hand."""

import math

import pytest
import torch

from olmo_rl.errors import UsageError
from olmo_rl.objectives.policy import PolicyLossConfig


def evaluate(new, old, sampler, advantages, sequences, **settings):
    """From probabilities to each token's loss and gradient, and the tokens that were held back."""
    logprobs = torch.tensor(new, dtype=torch.float64).log().requires_grad_()
    inputs = {
        "old": torch.tensor(old, dtype=torch.float64).log(),
        "logprobs": torch.tensor(sampler, dtype=torch.float64).log(),
        "advantages": torch.tensor(advantages, dtype=torch.float64),
        "weights": torch.ones(len(new)),
        "sequence_ids": torch.tensor(sequences),
    }
    config = PolicyLossConfig(**settings)
    config.validate()
    loss, metrics = config(logprobs, torch.zeros(len(new)), inputs)
    loss.sum().backward()
    held_back = metrics["policy/held_back_frac"].tolist()
    assert [slope == 0 for slope in logprobs.grad] == held_back, "the audit relies on this"
    return loss.tolist(), logprobs.grad.tolist()


def test_gspo_clips_whole_sequences_by_their_geometric_mean():
    # The tokens' ratios are (2, 1/2), (4, 1) and (4, 1), so the sequences' are 1, 2 and 2.
    new, old = [0.2, 0.1, 0.4, 0.3, 0.4, 0.3], [0.1, 0.2, 0.1, 0.3, 0.1, 0.3]
    loss, gradient = evaluate(new, old, old, [1, 1, 1, 1, -1, -1], [0, 0, 1, 1, 2, 2], name="gspo")
    assert loss == pytest.approx([-1, -1, -1.0004, -1.0004, 2, 2])
    assert gradient == pytest.approx([-1, -1, 0, 0, 2, 2])
    loss, _ = evaluate([0.1], [0.2], [0.2], [-1], [0], name="gspo", settings={"epsilon_low": "25e-2"})
    assert loss == pytest.approx([0.75])


def test_sapo_has_slope_one_at_ratio_one_and_fades_faster_for_negative_advantages():
    old = [0.2, 0.2, 0.2, 0.001]
    loss, gradient = evaluate([0.2, 0.4, 0.4, 0.9], old, old, [1, 1, -1, 1], [0, 1, 2, 3], name="sapo")
    up, down = 0.7310586, 0.7407749  # The sigmoids of 1 and of 1.05.
    assert loss == pytest.approx([-2, -4 * up, 4 / 1.05 * down, -4])
    assert gradient == pytest.approx([-1, -8 * up * (1 - up), 8 * down * (1 - down), 0])


def test_dppo_drops_only_tokens_that_moved_far_the_way_they_are_pushed():
    new, sampler = [0.6, 0.6, 0.3, 0.3, 0.01], [0.3, 0.3, 0.6, 0.6, 0.001]
    loss, gradient = evaluate(new, [0.5] * 5, sampler, [1, -1, 1, -1, 1], [0] * 5, name="dppo")
    assert loss == gradient == pytest.approx([0, 2, -0.5, 0, -10])


def test_dppo_kl_measures_the_binary_divergence():
    # From 0.5, the divergence is 0.0204 at 0.6 and 0.0872 at 0.7.
    loss, _ = evaluate([0.6, 0.7, 0.7, 1.0], [0.5] * 4, [0.5, 0.5, 0.5, 1.0], [1, 1, -1, 1], [0] * 4, name="dppo_kl")
    assert loss == pytest.approx([-1.2, 0, 1.4, -1])


@pytest.mark.parametrize(
    "settings, weights",
    [
        ({"rho_floor": 0.6, "rho_mask_low": 0.3, "rho_mask_high": 3.5}, [0, 2, 0.6, 0, 1.5]),
        ({"rho_per_sequence": True}, [0.6**0.5, 0.6**0.5, 2**0.5, 2**0.5, 1.5]),
        ({"rho_per_sequence": True, "rho_mask_high": 1.45}, [0.6**0.5, 0.6**0.5, 2**0.5, 2**0.5, 0]),
        # The mean distances from 1 are 1.4, 1.75 and 0.5. The advantages push the second and third further out.
        ({"rho_mask_by_tv": True, "rho_mask_high": 1.0}, [0.2, 0, 0, 2, 1.5]),
    ],
)
def test_ratio_masks(settings, weights):
    old, advantages = [0.02, 0.3, 0.05, 0.4, 0.15], [1, 1, -1, -1, 1]  # rho is 0.2, 3, 0.5, 4 and 1.5.
    _, gradient = evaluate(old, old, [0.1] * 5, advantages, [0, 0, 1, 1, 2], **settings)
    assert gradient == pytest.approx([-a * weight for a, weight in zip(advantages, weights, strict=True)])


def test_one_wild_token_counts_for_ten_nats_at_most_in_its_sequences_ratio():
    _, gradient = evaluate([1e-30, 0.5], [1e-30, 0.5], [0.5, 0.5], [1, 1], [0, 0], rho_per_sequence=True)
    assert gradient == pytest.approx([-math.exp(-5)] * 2)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"name": "gsop"}, "Did you mean 'gspo'"),
        ({"name": "gspo", "clip_high": 0.1}, "does not take loss.clip_high"),
        ({"name": "gspo", "settings": {"epsilon_hi": 0.1}}, "Did you mean 'epsilon_high'"),
        ({"name": "sapo", "settings": {"tau_positive": 0}}, "above 0"),
        ({"name": "dppo", "rho_cap": 3.0}, "remove loss.rho_cap"),
        ({"settings": {"clip_low": 0.1}}, "Set train_module.loss.clip_low"),
        ({"denominator": 100}, "average=constant"),
        ({"rho_mask_by_tv": True}, "needs a bound"),
        ({"rho_mask_low": 2, "rho_mask_high": 1}, "every token"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        PolicyLossConfig(**settings).validate()


@pytest.mark.parametrize(
    "loss, message",
    [
        (lambda logprobs: logprobs, r"cannot be called with \(logprobs, entropy, inputs\)"),
        (lambda logprobs, entropy, inputs: logprobs, "must return a pair"),
        (lambda logprobs, entropy, inputs: (logprobs.sum(), {}), "a loss for each token"),
        (lambda logprobs, entropy, inputs: (logprobs.detach(), {}), "has no gradient"),
        (lambda logprobs, entropy, inputs: (logprobs, {"note": "text"}), "metric 'note'"),
        (lambda logprobs, entropy, inputs: inputs["mask"], r"raised KeyError at .*test_algorithms.py, line \d+"),
        ("absent.py:loss", "There is no file"),
        ("math:pi", "not a function or a class"),
    ],
)
def test_a_mistake_in_a_users_loss_is_named(loss, message):
    with pytest.raises(UsageError, match=message):
        evaluate([0.5, 0.5], [0.5, 0.5], [0.5, 0.5], [1, 1], [0, 0], name=loss)

import math

import pytest
import torch

from olmo_rl.errors import UsageError
from olmo_rl.objectives.algorithms.score_centering import score_centering
from olmo_rl.objectives.losses import resolve_loss

RATIOS = [0.5, 0.5, 1.1, 5.0, 5.0]
ADVANTAGES = [1.0, -1.0, 2.0, 1.0, -1.0]
LOGS = [math.log(ratio) for ratio in RATIOS]


@pytest.mark.parametrize(
    ("name", "settings", "losses", "slopes"),
    [
        ("cross_entropy", None, [2, -2, 4, 2, -2], [-1, 1, -2, -1, 1]),
        ("importance_sampling", None, [-0.5, 0.5, -2.2, -5, 5], [-0.5, 0.5, -2.2, -5, 5]),
        ("ppo", None, [-0.5, 0.8, -2.2, -1.2, 5], [-0.5, 0, -2.2, 0, 5]),
        ("ppo", {"clip_high_threshold": 1.05}, [-0.5, 0.8, -2.1, -1.05, 5], [-0.5, 0, 0, 0, 5]),
        ("cispo", None, [1, -1, 4.4, 8, -8], [-0.5, 0.5, -2.2, -4, 4]),
        ("cispo", {"clip_low_threshold": 1}, [2, -2, 4.4, 8, -8], [-1, 1, -2.2, -4, 4]),
        (
            "dro",
            {"beta": 0.5},
            [2 * a + 0.25 * d * d for a, d in zip(ADVANTAGES, LOGS, strict=True)],
            [-a + 0.5 * d for a, d in zip(ADVANTAGES, LOGS, strict=True)],
        ),
    ],
)
def test_losses_and_gradients_equal_those_derived_by_hand(name, settings, losses, slopes):
    logprobs = torch.full((5,), -2.0, requires_grad=True)
    advantages = torch.tensor(ADVANTAGES)
    inputs = {"weights": advantages, "advantages": advantages, "logprobs": -2 - torch.tensor(LOGS)}
    terms, _ = resolve_loss(name, settings)[0](logprobs, torch.zeros(5), inputs)
    terms.sum().backward()
    assert terms.tolist() == pytest.approx(losses, rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx(slopes, rel=1e-5)


def test_gspo_takes_each_sequences_ratio_over_its_marked_tokens():
    logprobs = torch.full((5,), -2.0, requires_grad=True)
    inputs = {
        "logprobs": -2 - torch.tensor([9.0, 0.25, 1.0, 2.0, 8.0]).log(),
        "advantages": torch.tensor([0.0, 1.0, 1.0, 2.0, -2.0]),
        "sequence_ratio_mask": torch.tensor([0.0, 1.0, 1.0, 1.0, 1.0]),
        "sequence_ids": torch.tensor([0, 0, 0, 1, 1]),
    }
    # The two ratios are 0.5 and 4. Only the fourth token would gain by leaving the bounds, and is clipped.
    terms, _ = resolve_loss("gspo", {"clip_high_threshold": 1.5})[0](logprobs, torch.zeros(5), inputs)
    terms.sum().backward()
    assert terms.tolist() == pytest.approx([0, -0.5, -0.5, -3, 8])
    assert logprobs.grad.tolist() == pytest.approx([0, -0.5, -0.5, 0, 8])


def centered_gradient(logits, sampler, token, top):
    logits = logits.clone().requires_grad_()
    targets = torch.cat([torch.tensor([token]), sampler.topk(top).indices])
    inputs = {"logprobs": sampler[targets], "advantages": torch.ones(1 + top)}
    score_centering(logits.log_softmax(0)[targets], None, inputs, width=1 + top)[0].sum().backward()
    return logits.grad


@pytest.mark.parametrize("seed", range(5))
def test_score_centering_is_reinforce_on_policy_and_has_no_drift_off_it(seed):
    logits, other = torch.randn(2, 6, generator=torch.Generator().manual_seed(seed))
    reinforce = logits.softmax(0) - torch.eye(6)[2]
    torch.testing.assert_close(centered_gradient(logits, logits.log_softmax(0), 2, top=3), reinforce)
    sampler = other.log_softmax(0)
    drift = sum(sampler[token].exp() * centered_gradient(logits, sampler, token, top=6) for token in range(6))
    torch.testing.assert_close(drift, torch.zeros(6))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("crossentropy", None, "Did you mean 'cross_entropy'"),
        ("ppo", {"clip_low": 0.9}, "no setting 'clip_low'"),
        ("cross_entropy", {"beta": 1}, "It has none"),
        ("dro", {"beta": math.nan}, "must be a number"),
        ("ppo", {"clip_high_threshold": 0.28}, "is above clip_high_threshold"),
    ],
)
def test_bad_settings_are_refused(name, settings, message):
    with pytest.raises(UsageError, match=message):
        resolve_loss(name, settings)

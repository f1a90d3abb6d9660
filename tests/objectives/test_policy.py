import math

import pytest
import torch

from olmo_rl.objectives.kl import kl_estimate
from olmo_rl.objectives.policy import PolicyLossConfig

# Four tokens: r = new / old is 1.5, 0.5, 1.5, 0.5, and old / sampler is 0.5, 4, 1, 1.
SAMPLER, OLD, NEW = [0.4, 0.1, 0.2, 0.4], [0.2, 0.4, 0.2, 0.4], [0.3, 0.2, 0.3, 0.2]
ADVANTAGES = [1.0, 2.0, -1.0, -2.0]


def evaluate(with_old=True, **settings):
    new = torch.tensor(NEW).log().requires_grad_()
    inputs = {
        "logprobs": torch.tensor(SAMPLER).log(),
        "advantages": torch.tensor(ADVANTAGES),
        "weights": torch.ones(4),
        "reference": torch.full([4], 0.1).log(),
    } | ({"old": torch.tensor(OLD).log()} if with_old else {})
    loss, metrics = PolicyLossConfig(clip_low=0.2, clip_high=0.25, **settings)(new, torch.zeros(4), inputs)
    loss.sum().backward()
    return loss.tolist(), new.grad.tolist(), metrics


def test_dapo_off_policy():
    loss, gradient, metrics = evaluate()
    assert loss == pytest.approx([0.5 * -1.25, 2 * -1.0, 1.5, 1.6])
    assert gradient == pytest.approx([0, -2.0, 1.5, 0])
    assert metrics["policy/clipfrac_avg"].tolist() == [1, 0, 0, 1]


def test_cispo_off_policy():
    loss, gradient, _ = evaluate(name="cispo")
    slopes = [-0.5 * 1 * 1.25, -2 * 2 * 0.5, 1.25, 2 * 0.5]
    assert gradient == pytest.approx(slopes)
    assert loss == pytest.approx([slope * math.log(p) for slope, p in zip(slopes, NEW, strict=True)])


def test_a_single_pass_has_ratio_one_and_only_rho_corrects():
    _, gradient, metrics = evaluate(with_old=False)
    assert gradient == pytest.approx([-0.75, -2 * 2.0, 1.5, 2 * 0.5])
    assert metrics["val/ratio"].tolist() == [1.0] * 4


def test_old_from_sampler_clips_against_the_sampler():
    loss, _, _ = evaluate(old_from_sampler=True)
    assert loss == pytest.approx([-0.75, -2 * 1.25, 1.5, 2 * 0.8])


def test_rho_can_mask_instead_of_clamp():
    loss, _, _ = evaluate(rho_outside="mask", rho_floor=0.6)
    assert loss == pytest.approx([0, 0, 1.5, 1.6])


def test_the_kl_term_is_added():
    plain, _, _ = evaluate()
    loss, _, _ = evaluate(kl_weight=0.1, kl_estimator=0)
    assert loss == pytest.approx([term + 0.1 * math.log(p / 0.1) for term, p in zip(plain, NEW, strict=True)])


@pytest.mark.parametrize("estimator, expected", [(0, 0.693147), (1, 0.240227), (2, 0.193147), (3, 1.039721)])
def test_kl_estimators(estimator, expected):
    new, reference = torch.tensor(0.5).log(), torch.tensor(0.25).log()
    assert kl_estimate(estimator, new, reference, torch.tensor(1.5)).item() == pytest.approx(expected, abs=1e-6)

import runpy
from statistics import fmean

from tests.conftest import ROOT


def run_example(name):
    return runpy.run_path(str(ROOT / "scripts" / "examples" / name))["main"]()


def test_supervised_fine_tuning_lowers_the_loss():
    losses = run_example("sft.py")
    assert losses[-1] < losses[0] / 2


def test_dpo_widens_the_margin_from_zero():
    margins = run_example("dpo.py")
    assert abs(margins[0]) < 1e-5
    assert margins[-1] > 1


def test_the_rl_loop_raises_the_reward():
    rewards = run_example("rl_loop.py")
    assert rewards[0] < 0.15
    assert fmean(rewards[-3:]) > 0.5

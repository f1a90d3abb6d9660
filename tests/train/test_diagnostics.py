import dataclasses
import re

import pytest
from olmo_core.optim import AdamWConfig

from olmo_rl.run.codec import key_paths
from olmo_rl.run.config import RunConfig
from olmo_rl.train.diagnostics import CHECKS, Setup
from tests.jobs import train_tiny

CORRECT, REWARD = "objective/verifiable_correct_rate", "objective/verifiable_reward"
GAP, WAITING = "debug/vllm_vs_local_logprob_diff_mean", "time/trainer_waiting_for_data"
HEALTHY = {
    "scores": 0.3,
    REWARD: 0.3,
    CORRECT: 0.3,
    "val/stop_rate": 0.9,
    "batch/total_prompts": 10,
    "batch/filtered_prompts": 2,
    "batch/episodes": 80,
    "batch/staleness_max": 1,
    GAP: 0.02,
    "val/rho_clipfrac": 0.001,
    "policy/entropy_avg": 0.8,
    "verifier/timeouts": 0,
    "time/total": 10,
    "time/generation": 9,
    "time/reward": 1,
    "gpu/peak_memory_share": 0.8,
    "gpu/mfu": 0.35,
    WAITING: 2,
}
SETUP = Setup(max_tokens=512, learners=4, engines=4)


def warnings(changes, steps=30, **setup):
    """What a run is told, by check. A change is a value, or a function of the step."""
    rows = [HEALTHY | {k: v(step) if callable(v) else v for k, v in changes.items()} for step in range(1, steps + 1)]
    told = {}
    for step in range(1, steps + 1):
        for check in CHECKS:
            if text := check(rows[:step], dataclasses.replace(SETUP, **setup)):
                told.setdefault(check.__name__, text)
    return told


def rising(step):
    return min(0.95, 0.05 + 0.04 * step)


def falling_entropy(step):
    return 0.8 * 0.7**step


FAULTS = [
    ({"val/stop_rate": 0.3, REWARD: 0.1}, {}, "truncation", "70% .* 512 tokens. Raise --max-tokens"),
    ({"batch/filtered_prompts": 8, CORRECT: 0.03}, {}, "filtering", "80% .*3% .*samples_per_prompt"),
    ({"batch/filtered_prompts": 8, CORRECT: 0.95}, {}, "filtering", "80% .*retire_pass_rate"),
    ({GAP: 0.3, "batch/staleness_max": lambda step: step > 1}, {}, "disagreement", "by 0.3. .*precision=float32"),
    ({GAP: 0.3, "batch/staleness_max": 0}, {"top_p": 0.9}, "disagreement", "top_p=1"),
    ({"val/rho_clipfrac": 0.4}, {}, "disagreement", "40% .*optim.lr"),
    ({"policy/entropy_avg": falling_entropy}, {}, "entropy_collapse", "from 0.41 .*clip_high"),
    ({"verifier/timeouts": 8}, {}, "verifier_timeouts", "10% .*rewards.timeout"),
    ({"engine/preemptions": 20, "engine/cache_use": 1}, {}, "full_cache", "too small: 20 .*max_sequences"),
    ({"engine/cache_use": 0.98}, {}, "full_cache", "98% full .*gpu_memory"),
    ({"gpu/peak_memory_share": 0.95}, {}, "full_gpu", "95% .*pack_tokens"),
    ({"gpu/peak_memory_share": 0.8, "gpu/allocation_retries": 2}, {}, "full_gpu", "3 recent steps"),
    ({"gpu/mfu": 0.08, "gpu/peak_memory_share": 0.3}, {}, "low_mfu", "8% .*raise train_module.pack_tokens"),
    ({"gpu/mfu": 0.08}, {}, "low_mfu", r"\(MFU\). Set train_module.compile_model"),
    # The learners have 4 x 0.25 = 1 device's work and the engines 4: 2 + 6 takes 0.67, and 1 + 7 takes 1.
    ({WAITING: 7.5, "time/generation": 10}, {}, "idling", "learner sat idle for 75% .*try 2 .*count=6"),
    ({WAITING: 0, "time/generation": 3}, {}, "idling", "engines sat idle for 70% .*try 6 .*count=2"),
    ({WAITING: 7.5, "time/generation": 10}, {"engines": 2, "devices_per_engine": 2}, "idling", "try 2 .*count=3"),
    ({WAITING: 8}, {"learners": 1, "engines": 1}, "idling", "Raise data_loader.engine.count"),
    ({WAITING: 0, "time/generation": 3}, {"learners": 1, "engines": 1}, "idling", "Add learners"),
    ({WAITING: 8, "time/generation": 2, "time/reward": 9}, {}, "idling", "rewards.workers"),
    ({WAITING: 6, "time/generation": 6}, {"max_staleness": 0}, "idling", "--max-staleness 0"),
]


@pytest.mark.parametrize(("changes", "setup", "check", "pattern"), FAULTS)
def test_a_fault_gets_one_warning_with_options_that_exist(changes, setup, check, pattern):
    told = warnings(changes, **setup)
    assert list(told) == [check] and re.search(pattern, told[check]), told
    keys = {path for path, _ in key_paths(RunConfig) + key_paths(AdamWConfig, "train_module.optim.")}
    assert set(re.findall(r"(?:data_loader|train_module)(?:\.\w+)+", told[check])) <= keys


@pytest.mark.parametrize(
    ("changes", "setup"),
    [
        ({}, {}),
        (dict.fromkeys(HEALTHY), {}),
        (dict.fromkeys(HEALTHY, 0) | {"val/stop_rate": 1, "gpu/mfu": None}, {}),
        ({"val/stop_rate": rising, REWARD: 0.05}, {}),
        ({"val/stop_rate": 0, REWARD: 6}, {"reward_scale": 10}),
        ({"batch/filtered_prompts": 8, CORRECT: rising}, {}),
        ({GAP: 0.25}, {}),
        ({"policy/entropy_avg": falling_entropy, CORRECT: 0.97}, {}),
        ({"policy/entropy_avg": falling_entropy, "scores": rising}, {}),
        ({"verifier/timeouts": lambda step: 2 * (step == 1)}, {}),
        ({WAITING: 8}, {"takes_turns": True}),
        ({WAITING: lambda step: 999 if step == 1 else 2, "time/total": lambda step: 1000 if step == 1 else 10}, {}),
    ],
    ids=[
        *("healthy", "not finite", "zeros", "learning to stop", "no need to stop", "filtered while learning"),
        *("stale", "sure and right", "sure and improving", "a rare timeout", "taking turns", "a slow start"),
    ],
)
def test_no_false_alarm(changes, setup):
    assert warnings(changes, **setup) == {}


def test_a_plateau_like_the_quickstarts_is_told_only_if_it_lasts():
    def accuracy(step):
        return min(0.7, 0.15 * step)

    plateau = {
        "batch/filtered_prompts": 7,
        "policy/entropy_avg": falling_entropy,
        CORRECT: accuracy,
        "scores": accuracy,
    }
    assert warnings(plateau, steps=49) == {}
    assert set(warnings(plateau, steps=60)) == {"filtering", "entropy_collapse"}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
def test_the_tiny_recipe_gets_no_warning(tmp_path, seed):
    assert "warning" not in train_tiny(tmp_path / "run", f"--seed={seed}").succeed().output()


def test_a_real_fault_is_told_once(tmp_path):
    flags = ["--steps=12", "--no-active-sampling", "--data_loader.rewards.truncated_reward=0", "--max-tokens=2"]
    output = train_tiny(tmp_path / "run", *flags).succeed().output()
    (warning,) = re.findall(r"^warning: .*", output, re.MULTILINE)
    assert "cut off at 2 tokens. Raise --max-tokens" in warning

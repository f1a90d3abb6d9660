import itertools

import numpy as np
import pytest

from olmo_rl.evals.statistics import interval, majority, paired_interval, pass_at
from olmo_rl.evals.summary import describe_sample, summarize
from olmo_rl.types import NO_VERDICT, Completion, Episode, Prompt


@pytest.mark.parametrize("correct", range(6))
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct):
    for k in range(1, 6):
        subsets = list(itertools.combinations([True] * correct + [False] * (5 - correct), k))
        assert pass_at(k, 5, correct) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_majority():
    assert majority(["7", "7", "8"], [True, True, False]) == 1
    assert majority(["8", "8", "7"], [False, False, True]) == 0
    assert majority(["7", "8", "9", "7", "8"], [True, False, False, True, False]) == 0.5
    assert majority([None, None, "7"], [False, False, True]) == 1
    assert majority([None], [False]) == 0


def test_intervals_by_hand():
    # Agresti-Coull for 6 of 30: p = 7.9207 / 33.8415 = 0.23405, and 1.96 sqrt(p (1 - p) / 33.8415) = 0.14265.
    assert interval([1] * 6 + [0] * 24) == pytest.approx([0.09140, 0.37671], abs=1e-4)
    # For 0 of 30: p = 0.05676, and the half-width is 0.07796.
    assert interval([0] * 30) == pytest.approx([0, 0.13471], abs=1e-4)
    # Sixteen halves: only the 3.8415 added problems deviate, by 0.5, so 1.96 sqrt(3.8415 / 4) / 19.8415 = 0.09680.
    assert interval([0.5] * 16) == pytest.approx([0.40320, 0.59680], abs=1e-4)
    # Bonett-Price for 7 gained and 1 lost of 30: 8/32 - 2/32 = 0.1875, and 1.96 sqrt((10/32 - 0.1875²) / 32) = 0.18247.
    assert paired_interval([1] * 7 + [-1] + [0] * 22) == pytest.approx([0.00503, 0.36997], abs=1e-4)


@pytest.mark.parametrize("a, b, k", [(0.1, 2, 32), (0.3, 0.6, 1), (0.3, 0.6, 32), (5, 5, 8)])
def test_intervals_cover_the_truth_on_thirty_problems(a, b, k):
    random = np.random.default_rng(0)
    chances = random.beta(a, b, (1000, 30))
    before, after = (random.binomial(k, p) / k for p in (chances, chances + 0.1 * (1 - chances)))
    mean = a / (a + b)
    for intervals, truth in (
        (map(interval, before.tolist()), mean),
        (map(paired_interval, (after - before).tolist()), 0.1 * (1 - mean)),
    ):
        assert sum(low <= truth <= high for low, high in intervals) >= 935


def test_a_summary_by_hand():
    def problem(*samples):
        episodes = [
            Episode(Completion((0,) * len(text), finish="stop" if text else "length"), text, 10.0 * correct, correct)
            for text, correct in samples
        ]
        return [describe_sample(Prompt("p", ()), index, episode) for index, episode in enumerate(episodes)]

    summary = summarize(
        {
            "a": problem(("Answer: 0.5", True), (r"\boxed{1/2}", True), ("Answer: 777", False)),
            "b": problem(("Answer: 111", True), ("Answer: 2.0", False), (r"\boxed{002}", False)),
            "c": problem(("", False), ("", False), ("Answer: 333", False)),
        }
    )
    expected = {"avg_at_k": 3 / 9, "pass_at_k": 2 / 3, "majority": 1 / 3, "truncation_rate": 2 / 9}
    expected |= {"no_answer_rate": 2 / 9, "verifier_fault_rate": 0, "mean_reward": 30 / 9, "mean_tokens": 77 / 9}
    assert {key: value for key, value in summary.items() if isinstance(value, float)} == pytest.approx(expected)
    assert summary["pass_at"] == pytest.approx({"1": 1 / 3, "2": (1 + 2 / 3) / 3, "3": 2 / 3})
    assert summary["avg_at_k_interval"] == interval([2 / 3, 1 / 3, 0])


def test_a_sample_that_could_not_be_scored_is_counted_and_is_not_wrong():
    prompt, completion = Prompt("p", (1,)), Completion((1,), (0.0,), (0,), "stop")
    right = describe_sample(prompt, 0, Episode(completion, "Answer: 1", 1.0, True))
    wrong = describe_sample(prompt, 0, Episode(completion, "Answer: 2", -1.0))
    unscored = describe_sample(prompt, 1, Episode(completion, "Answer: 2", 0.0, masked=NO_VERDICT, fault="error"))
    summary = summarize({"a": [right, unscored], "b": [right, wrong], "c": [unscored, unscored]})
    assert (summary["avg_at_k"], summary["mean_reward"], summary["pass_at"]["2"]) == (0.75, 0.5, 1.0)
    assert (summary["unscored_samples"], summary["verifier_fault_rate"]) == (3, 0.5)

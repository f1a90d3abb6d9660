"""Scores and their uncertainty. The unit is the problem: samples of one problem are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.959963984540054
"""95% of a normal distribution lies within this many standard deviations."""


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one: an unbiased pass@k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(votes: Sequence[str | None], correct: Sequence[bool]) -> float:
    """The chance that a sample with the commonest answer is correct, so a tie earns a share. None casts no vote."""
    counts = Counter(vote for vote in votes if vote is not None)
    most = max(counts.values(), default=None)
    winners = [is_correct for vote, is_correct in zip(votes, correct, strict=True) if vote and counts[vote] == most]
    return sum(winners) / len(winners) if winners else 0.0


def interval(scores: Sequence[float]) -> list[float]:
    """A 95% interval for the mean of scores in [0, 1]. If all are 0 or 1, it is Agresti and Coull's."""
    return _padded_interval(scores, low=0.0, padding=Z**2 / 2)


def paired_interval(differences: Sequence[float]) -> list[float]:
    """A 95% interval for the mean of differences in [-1, 1]. If all are -1, 0 or 1, it is Bonett and Price's."""
    return _padded_interval(differences, low=-1.0, padding=1.0)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """A 95% normal interval for the mean of values that have no bounds. One value shows no spread, so it has none."""
    if len(values) < 2:
        return None
    half_width = Z * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - half_width, fmean(values) + half_width]


def _padded_interval(values: Sequence[float], low: float, padding: float) -> list[float]:
    """A normal interval, after adding `padding` problems at each end of the range.

    Without them, 0 of 30 would have the interval [0, 0].
    """
    count = len(values) + 2 * padding
    mean = (math.fsum(values) + padding * (low + 1)) / count
    squares = math.fsum((value - mean) ** 2 for value in values) + padding * ((low - mean) ** 2 + (1 - mean) ** 2)
    half_width = Z * math.sqrt(squares) / count
    return [max(low, mean - half_width), min(1.0, mean + half_width)]

"""GRPO's advantage (arXiv 2402.03300), and Dr. GRPO's (arXiv 2503.20783), which leaves out the division."""

import statistics
from collections.abc import Sequence


def centered(rewards: Sequence[float]) -> list[float]:
    # `statistics.mean` is exact, so equal rewards give exactly 0 and not rounding noise for a division to blow up.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standard(rewards: Sequence[float]) -> list[float]:
    scale = statistics.pstdev(rewards) + 1e-8
    return [advantage / scale for advantage in centered(rewards)]

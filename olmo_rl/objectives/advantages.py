"""How much better each episode did than its group."""

import statistics
from collections.abc import Sequence
from typing import Literal

Normalization = Literal["centered", "standard"]


def group_advantages(rewards: Sequence[float], normalization: Normalization = "centered") -> list[float]:
    # `statistics.mean` is exact, so equal rewards give exactly 0 and not rounding noise for the division to blow up.
    mean = statistics.mean(rewards)
    scale = statistics.pstdev(rewards) + 1e-8 if normalization == "standard" else 1.0
    return [(reward - mean) / scale for reward in rewards]

"""MaxRL (arXiv 2602.02710): dividing by the mean makes a problem that is solved at rate m weigh about 1/m."""

import statistics
from collections.abc import Sequence

from olmo_rl.errors import UsageError


def maxrl(rewards: Sequence[float]) -> list[float]:
    if min(rewards) < 0:
        raise UsageError(
            f"train_module.advantages=maxrl needs rewards of 0 or more, and met {min(rewards):g}. "
            "Remove the penalties of data_loader.rewards, or choose other advantages."
        )
    mean = statistics.mean(rewards)
    if mean == 0:
        return [0.0] * len(rewards)
    return [(reward - mean) / mean for reward in rewards]

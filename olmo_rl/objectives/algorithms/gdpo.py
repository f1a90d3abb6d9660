"""GDPO (arXiv 2601.05242): each part of the reward is standardized in its group, so a small one is not drowned."""

import statistics
from collections.abc import Mapping, Sequence

from olmo_rl.errors import UsageError, suggest
from olmo_rl.objectives.algorithms.grpo import standard
from olmo_rl.types import ENV_REWARD, Episode, Group


def gdpo(groups: Sequence[Group], weights: Mapping[str, float] | None = None) -> list[list[float]]:
    """`weights` names the `Episode.parts` that count. By default each verifier's own score does, with weight 1."""
    present = {name for group in groups for episode in group.episodes for name in episode.parts}
    if weights is None:
        weights = {name: 1.0 for name in sorted(present) if "/" not in name}
    if not present & set(weights):
        hint = suggest(next(iter(weights), ""), present) if present else "These rollouts have none."
        raise UsageError(f"gdpo found none of the parts {sorted(weights)} in a step's rewards. {hint}")

    sums = [_weighted_sum(group, weights) for group in groups]
    # The sums of each group have mean 0, so standardizing them over the batch only divides them.
    scale = statistics.pstdev(value for values in sums for value in values) + 1e-8
    return [[value / scale for value in values] for values in sums]


def _weighted_sum(group: Group, weights: Mapping[str, float]) -> list[float]:
    totals = standard([_penalties(episode) for episode in group.episodes])
    for name, weight in weights.items():
        scores = standard([episode.parts.get(name, 0.0) for episode in group.episodes])
        totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
    return totals


def _penalties(episode: Episode) -> float:
    """Those for length and truncation: a part of their own, with weight 1. Rounding must not make one from nothing."""
    return round(episode.reward - episode.verifier_reward - episode.parts.get(ENV_REWARD, 0.0), 9)

"""Advantages that need no group, and so allow one sample a prompt."""

from collections.abc import Sequence

from olmo_rl.objectives.algorithms.grpo import standard
from olmo_rl.types import Group


def batch_standard(groups: Sequence[Group]) -> list[list[float]]:
    """Rewards standardized over the whole batch, as in REINFORCE++ (arXiv 2501.03262)."""
    advantages = iter(standard([episode.reward for group in groups for episode in group.episodes]))
    return [[next(advantages) for _ in group.episodes] for group in groups]


def no_advantage(rewards: Sequence[float]) -> list[float]:
    """For distillation with no reward: the teacher alone gives the advantage."""
    return [0.0] * len(rewards)

"""What a prompt sampler is shown."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from olmo_rl.types import Group, Prompt

KEPT_RESULTS = 8
"""For each prompt. Every checkpoint holds them all."""


class GroupResult(NamedTuple):
    """How one group of a prompt was scored, whether it was then trained on or filtered."""

    step: int
    """How many steps the run had taken."""
    reward: float
    """The group's mean."""
    pass_rate: float
    had_signal: bool
    """Its rewards differed, so there was something to learn from it."""


class PromptHistory:
    """The prompts of a run by index, and how each has fared. A prompt sampler reads it, and returns the next indices.

    def hardest_first(history, rng):
        return sorted(range(len(history)), key=lambda index: history.pass_rate(index, default=0.0))
    """

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.prompts = prompts
        """`prompts[index].columns` has a row's own columns. Each look-up tokenizes the prompt."""
        self.step = 0
        """How many steps the run has taken."""
        self.draws = [0] * len(prompts)
        """How often each prompt was drawn, counting groups that are still being sampled."""
        self.results: list[tuple[GroupResult, ...]] = [()] * len(prompts)
        """Each prompt's last 8, oldest first."""

    def __len__(self) -> int:
        return len(self.prompts)

    def pass_rate(self, index: int, default: float = 0.5) -> float:
        """The mean over a prompt's results, or `default` before its first."""
        return statistics.fmean([result.pass_rate for result in self.results[index]] or [default])


def note_result(history: PromptHistory, index: int, group: Group, had_signal: bool) -> None:
    """A group that could not be scored says nothing about its prompt."""
    if scored := [episode for episode in group.episodes if episode.has_reward]:
        reward = statistics.fmean(episode.reward for episode in scored)
        pass_rate = statistics.fmean(episode.correct for episode in scored)
        result = GroupResult(history.step, reward, pass_rate, had_signal)
        history.results[index] = (*history.results[index], result)[-KEPT_RESULTS:]

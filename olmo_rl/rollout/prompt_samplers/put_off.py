"""Puts off the prompts that are always or never solved, after GRESO (arXiv 2506.02177).

Active sampling finds that a group has nothing to teach only once it is generated. A prompt whose last groups were like
that will most likely give another, so it sits out most rounds. It never sits out all, as the policy changes.
"""

import numpy as np

from olmo_rl.errors import UsageError
from olmo_rl.rollout.prompt_samplers.history import GroupResult, PromptHistory


class PutOff:
    def __init__(self, decay: float = 0.25, revisit: float = 0.05) -> None:
        """A prompt's chance to be in a round falls by `decay` with each useless group in a row, down to `revisit`."""
        for name, value in (("decay", decay), ("revisit", revisit)):
            if not isinstance(value, int | float) or not 0 < value <= 1:
                raise UsageError(f"data_loader.prompt_sampler_settings.{name} must be above 0 and at most 1.")
        self._decay, self._revisit = decay, revisit

    def __call__(self, history: PromptHistory, rng: np.random.Generator) -> np.ndarray:
        streaks = np.array([_useless_in_a_row(results) for results in history.results])
        chances = np.maximum(self._decay**streaks, self._revisit)
        order = rng.permutation(len(history))
        # The most promising prompts are in every round, so none is empty.
        is_chosen = rng.random(len(history)) * chances.max() < chances
        return order[is_chosen[order]]


def _useless_in_a_row(results: tuple[GroupResult, ...]) -> int:
    count = 0
    for result in reversed(results):
        if result.had_signal:
            break
        count += 1
    return count

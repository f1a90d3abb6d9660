"""Prompt samplers that go through all the prompts in each round, whatever their history."""

from collections.abc import Sequence

import numpy as np

from olmo_rl.rollout.prompt_samplers.history import PromptHistory


def in_order(history: PromptHistory, rng: np.random.Generator) -> Sequence[int]:
    """The order of the data, as for a file that is sorted from easy to hard."""
    return range(len(history))

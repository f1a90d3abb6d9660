"""From scored groups to the learner's data: advantages, what is left out, and each token's weight."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from olmo_rl.objectives.advantages import Normalization, group_advantages
from olmo_rl.store.witness import ZERO_ADVANTAGE
from olmo_rl.types import Completion, Datum, Group


@dataclass(frozen=True)
class Sample:
    id: str
    prompt: tuple[int, ...]
    completion: Completion
    advantage: float

    def datum(self, weight: float) -> Datum:
        """Positions, never token ids, decide where the loss is: a pad or EOS id in the prompt means nothing."""
        tokens = np.concatenate([self.prompt, self.completion.tokens], dtype=np.int64)
        first = len(self.prompt) - 1

        def on_response(values: Any) -> np.ndarray:
            padded = np.zeros(len(tokens) - 1, np.float32)
            padded[first:] = values
            return padded

        inputs = {
            "target_tokens": tokens[1:],
            "logprobs": on_response(self.completion.logprobs),
            "advantages": on_response(self.advantage),
            "weights": on_response(weight),
        }
        return Datum(tokens[:-1].tolist(), inputs, first_target=first, id=self.id)


def plan_updates(
    groups: Sequence[Group], normalization: Normalization, average: str, mini_batches: int, keep_zero_advantage: bool
) -> tuple[list[list[Datum]], dict[str, str]]:
    """The data of each mini-batch, and the samples left out with their reasons.

    A masked sample counts in its group's mean but in no denominator. One with zero advantage has no gradient, so it
    needs no pass, but it stays in the denominator.
    """
    samples, skipped = [], {}
    for group in groups:
        advantages = group_advantages([episode.reward for episode in group.episodes], normalization)
        for index, (episode, advantage) in enumerate(zip(group.episodes, advantages, strict=True)):
            sample = Sample(group.sample_id(index), group.prompt.tokens, episode.completion, advantage)
            if episode.masked:
                skipped[sample.id] = episode.masked
                continue
            samples.append(sample)
            if advantage == 0 and not keep_zero_advantage:
                skipped[sample.id] = ZERO_ADVANTAGE
    updates = []
    for index in range(mini_batches):
        part = samples[index * len(samples) // mini_batches : (index + 1) * len(samples) // mini_batches]
        tokens = sum(len(sample.completion.tokens) for sample in part)
        updates.append(
            [
                sample.datum(1 / (tokens if average == "token" else len(part) * len(sample.completion.tokens)))
                for sample in part
                if sample.id not in skipped
            ]
        )
    return updates, skipped


def with_input(data: Sequence[Datum], name: str, values: Sequence[Any]) -> list[Datum]:
    return [
        dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, name: value})
        for datum, value in zip(data, values, strict=True)
    ]

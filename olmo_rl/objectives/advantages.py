"""How much better each episode did than it might have: by one of our estimators, or the user's own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from olmo_rl.objectives.algorithms.gdpo import gdpo
from olmo_rl.objectives.algorithms.grpo import centered, standard
from olmo_rl.objectives.algorithms.maxrl import maxrl
from olmo_rl.objectives.algorithms.reinforce import batch_standard, no_advantage
from olmo_rl.objectives.plugins import Plugin
from olmo_rl.types import Episode, Group

ADVANTAGES: dict[str, Callable[..., Any]] = {
    "centered": centered,
    "standard": standard,
    "maxrl": maxrl,
    "gdpo": gdpo,
    "batch": batch_standard,
    "none": no_advantage,
}
AGAINST_GROUP_MEAN = ("centered", "standard", "maxrl")
"""These are 0 just where a reward is its group's mean, which the audit can check for itself."""
NEED_GROUPS = (*AGAINST_GROUP_MEAN, "gdpo")
"""These give nothing to learn from with one sample a prompt."""


class AdvantageEstimator:
    """Calls a function of a group's `rewards`, or, if its first parameter is named `groups`, of the whole batch.

    Either way the function sees only the episodes that have a reward. It gives each one number, or one for each of
    its sampled tokens.
    """

    def __init__(self, choice: str | Callable[..., Any], settings: Mapping[str, Any] | None = None) -> None:
        self.plugin = Plugin(
            "train_module.advantages",
            choice,
            ADVANTAGES,
            arguments=("rewards",),
            settings=settings or {},
            settings_key="train_module.advantage_settings",
        )
        self.is_against_group_mean = choice in AGAINST_GROUP_MEAN
        self._takes_groups = next(iter(self.plugin.signature.parameters)) == "groups"

    def __call__(self, groups: Sequence[Group]) -> dict[str, np.ndarray]:
        """By sample id: an array of one advantage, or of one for each token. Episodes with no reward are absent."""
        rewarded: list[Group] = []
        sample_ids: list[list[str]] = []
        for group in groups:
            places = [index for index, episode in enumerate(group.episodes) if episode.has_reward]
            if places:
                rewarded.append(dataclasses.replace(group, episodes=tuple(group.episodes[i] for i in places)))
                sample_ids.append([group.sample_id(index) for index in places])

        if self._takes_groups and rewarded:
            by_group = self._one_each(self.plugin(rewarded), len(rewarded), "groups")
        else:
            by_group = [self.plugin([episode.reward for episode in group.episodes]) for group in rewarded]

        advantages = {}
        for group, ids, values in zip(rewarded, sample_ids, by_group, strict=True):
            values = self._one_each(values, len(ids), f"rewards of group {group.id}")
            for sample, episode, value in zip(ids, group.episodes, values, strict=True):
                advantages[sample] = self._checked(value, sample, episode)
        return advantages

    def _one_each(self, returned: Any, count: int, what: str) -> list[Any]:
        try:
            values = list(returned)
        except TypeError:
            raise self.plugin.mistake(f"must return a list, with an entry for each of the {what}.") from None
        if len(values) != count:
            raise self.plugin.mistake(f"returned {len(values)} entries for the {count} {what}.")
        return values

    def _checked(self, value: Any, sample: str, episode: Episode) -> np.ndarray:
        tokens = len(episode.completion.tokens)
        try:
            array = np.asarray(value, np.float64)
        except (TypeError, ValueError, RuntimeError):
            array = np.array(np.nan)
        if array.shape not in ((), (tokens,)):
            raise self.plugin.mistake(
                f"gave sample {sample} advantages of shape {array.shape}. Give one number, or a list of {tokens}, "
                "one for each sampled token."
            )
        if not np.isfinite(array).all():
            raise self.plugin.mistake(f"gave sample {sample} an advantage that is no finite number: {value!r:.80}.")
        return array.reshape(-1)

"""Which scored groups are worth training on, and what to tell the user when none is."""

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from olmo_rl.errors import RunError
from olmo_rl.types import NON_FINITE_LOGPROB, Group

SOLVED_SHARE = 0.95


class NothingToLearn(RunError):
    """No batch can be formed any more. `solved` is true if that is because the model gets every prompt right."""

    def __init__(self, message: str, *, solved: bool) -> None:
        super().__init__(message)
        self.solved = solved


def classify_group(
    group: Group, active_sampling: bool, compare_parts: bool = False
) -> Literal["finished", "filtered", "failed"]:
    """A group has failed if it has no usable episode, and is filtered if it would give no gradient."""
    rewarded = [episode for episode in group.episodes if episode.has_reward]
    if all(episode.fault or episode.masked == NON_FINITE_LOGPROB for episode in rewarded):
        return "failed"
    if not active_sampling:
        return "finished"
    return "finished" if has_signal(group, compare_parts) else "filtered"


def has_signal(group: Group, compare_parts: bool = False) -> bool:
    """Whether its rewards differ. For advantages that keep a reward's parts apart, a difference in one is enough."""
    rewarded = [episode for episode in group.episodes if episode.has_reward]
    if all(episode.masked for episode in rewarded):
        return False
    if len({episode.reward for episode in rewarded}) > 1:
        return True
    return compare_parts and any(episode.parts != rewarded[0].parts for episode in rewarded)


def pass_rate(group: Group) -> float:
    """The share of correct episodes among those that were scored."""
    return fmean([episode.correct for episode in group.episodes if episode.has_reward] or [0.0])


def explain_useless_groups(groups: Sequence[Group]) -> NothingToLearn:
    """Why these groups, discarded in a row, gave no signal."""
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode for episode in episodes if episode.has_reward]
    correct = fmean([episode.correct for episode in scored] or [0.0])
    # A few right answers among mostly unscored ones prove nothing.
    if correct >= SOLVED_SHARE and 2 * len(scored) > len(episodes):
        return NothingToLearn(
            f"The task is solved: {correct:.0%} of the completions of the last {len(groups)} groups are correct.",
            solved=True,
        )

    lines = [f"The last {len(groups)} groups gave nothing to learn from ({correct:.0%} of completions correct)."]
    lines.append("Completions:")
    for group in groups[-3:]:
        truth, example = textwrap.shorten(repr(group.prompt.ground_truth), 60), group.episodes[0]
        lines.append(f"  {group.prompt.id} expects {truth}; reward {example.reward:g} for {example.text[-200:]!r}")
    lines.append("Likely causes:")
    lines += [f"  - {cause}" for cause in _likely_causes(groups)]
    lines.append("Other prompts or sampling need a new --save-folder. To go on, raise data_loader.max_useless_groups.")
    return NothingToLearn("\n".join(lines), solved=False)


def _likely_causes(groups: Sequence[Group]) -> list[str]:
    episodes = [episode for group in groups for episode in group.episodes]
    causes = []
    truncated = fmean(episode.completion.truncated for episode in episodes)
    if truncated > 0.5:
        causes.append(f"{truncated:.0%} of the completions are truncated: raise --max-tokens.")
    faults = fmean(episode.fault is not None for episode in episodes)
    if faults > 0.1:
        causes.append(f"The verifier failed on {faults:.0%} of the completions: try them with `olmo-rl score`.")
    unplayed = fmean(episode.fault is None and not episode.has_reward for episode in episodes)
    if unplayed > 0.1:
        causes.append(f"The environment failed in {unplayed:.0%} of the episodes: see the warnings above.")
    if all(len({episode.text for episode in group.episodes}) == 1 for group in groups):
        causes.append(
            "The samples of each group are the same text: raise data_loader.temperature, or lower the learning rate."
        )
    causes.append("The prompts may not ask for the answer format that the verifier reads: check `olmo-rl data`.")
    causes.append("The problems may be too hard for this model, or their answers wrong.")
    return causes

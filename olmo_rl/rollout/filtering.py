"""Which scored groups are worth training on, and what to tell the user when none is."""

import textwrap
from collections.abc import Sequence
from typing import Literal

from olmo_rl.types import NON_FINITE_LOGPROB, Group

SOLVED_SHARE = 0.95


class NothingToLearn(Exception):
    """No batch can be formed any more."""

    def __init__(self, message: str, *, solved: bool) -> None:
        super().__init__(message)
        self.solved = solved


def judge(group: Group, active_sampling: bool) -> Literal["finished", "filtered", "failed"]:
    episodes = group.episodes
    if all(episode.fault or episode.masked == NON_FINITE_LOGPROB for episode in episodes):
        return "failed"
    has_signal = len({episode.reward for episode in episodes}) > 1 and not all(e.masked for e in episodes)
    return "finished" if has_signal or not active_sampling else "filtered"


def pass_rate(group: Group) -> float:
    return sum(episode.correct for episode in group.episodes) / len(group.episodes)


def explain_drought(groups: Sequence[Group]) -> NothingToLearn:
    """Why these groups, discarded in a row, gave no signal."""
    episodes = [episode for group in groups for episode in group.episodes]
    correct = sum(episode.correct for episode in episodes) / len(episodes)
    truncated = sum(episode.completion.truncated for episode in episodes) / len(episodes)
    faults = sum(episode.fault is not None for episode in episodes) / len(episodes)
    if correct >= SOLVED_SHARE:
        return NothingToLearn(
            f"The task is solved: {correct:.0%} of the completions of the last {len(groups)} groups are correct.",
            solved=True,
        )
    causes = [
        (truncated > 0.5, f"{truncated:.0%} of the completions are truncated: raise --max-tokens."),
        (faults > 0.1, f"The verifier failed on {faults:.0%} of the completions: try them with `olmo-rl score`."),
        (
            all(len({episode.text for episode in group.episodes}) == 1 for group in groups),
            "The samples of each group are the same text: raise data_loader.temperature, or lower the learning rate.",
        ),
        (True, "The prompts may not ask for the answer format that the verifier reads: check `olmo-rl data`."),
        (True, "The problems may be too hard for this model, or their answers wrong."),
    ]
    examples = [
        f"  {group.prompt.id} expects {textwrap.shorten(repr(group.prompt.ground_truth), 60)}; reward "
        f"{group.episodes[0].reward:g} for {group.episodes[0].text[-200:]!r}"
        for group in groups[-3:]
    ]
    return NothingToLearn(
        "\n".join(
            [
                f"The last {len(groups)} groups gave nothing to learn from ({correct:.0%} of completions correct).",
                "Completions:",
                *examples,
                "Likely causes:",
                *(f"  - {cause}" for likely, cause in causes if likely),
                "Other prompts or sampling need a new --save-folder. To go on, raise data_loader.max_useless_groups.",
            ]
        ),
        solved=False,
    )

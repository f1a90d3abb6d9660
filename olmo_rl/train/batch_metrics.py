"""Metrics of a step's rollouts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from olmo_rl import metric_names
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.types import NON_FINITE_LOGPROB, Episode, Group


def batch_metrics(rollouts: StepRollouts) -> dict[str, float]:
    """Rewards and lengths are those of everything sampled, before filtering; staleness is that of the batch."""
    groups = rollouts.trained + rollouts.filtered + rollouts.failed
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [len(episode.completion.tokens) for episode in episodes]
    batch = [episode for group in rollouts.trained for episode in group.episodes]
    versions = [episode.completion.versions for episode in batch if episode.completion.versions] or [(0,)]
    staleness = [rollouts.step - 1 - spanned[0] for spanned in versions]
    faults = Counter(episode.fault for episode in episodes)
    return {
        **_reward_metrics(groups),
        **_turn_metrics(episodes),
        metric_names.LENGTH_MEAN: fmean(lengths),
        metric_names.LENGTH_MIN: min(lengths),
        metric_names.LENGTH_MAX: max(lengths),
        metric_names.STOP_RATE: fmean(not episode.completion.truncated for episode in episodes),
        metric_names.GROUPS: len(groups),
        metric_names.FILTERED_GROUPS: len(rollouts.filtered),
        metric_names.FAILED_GROUPS: len(rollouts.failed),
        metric_names.EPISODES: len(episodes),
        metric_names.MASKED_EPISODES: sum(episode.masked is not None for episode in batch),
        metric_names.UNSCORED_EPISODES: sum(not episode.has_reward for episode in episodes),
        metric_names.NON_FINITE_EPISODES: sum(episode.masked == NON_FINITE_LOGPROB for episode in episodes),
        metric_names.STALENESS_MEAN: fmean(staleness),
        metric_names.STALENESS_MAX: max(staleness),
        metric_names.MULTI_VERSION_SHARE: fmean(spanned[0] != spanned[-1] for spanned in versions),
        metric_names.VERIFIER_TIMEOUTS: faults["timeout"],
        metric_names.VERIFIER_CRASHES: faults["crash"],
        metric_names.VERIFIER_ERRORS: faults["error"],
        metric_names.EPOCH: max(group.epoch for group in rollouts.trained),
    }


def _turn_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    if not any(episode.turns for episode in episodes):
        return {}
    results = [message for episode in episodes for message in episode.transcript if message["role"] == "tool"]
    return {
        metric_names.TURNS: fmean(len(episode.turns) or 1 for episode in episodes),
        metric_names.TOOL_CALLS: len(results) / len(episodes),
        metric_names.TOOL_ERROR_RATE: sum(result.get("error", False) for result in results) / max(1, len(results)),
        metric_names.TOOL_SECONDS: sum(result.get("seconds", 0.0) for result in results) / len(episodes),
    }


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each is a mean over the episodes that it applies to. One that could not be scored is in none."""
    values: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        source = group.prompt.source
        for episode in group.episodes:
            if not episode.has_reward:
                continue
            values[metric_names.REWARD].append(episode.reward)
            values[metric_names.VERIFIER_REWARD].append(episode.verifier_reward)
            values[metric_names.CORRECT_RATE].append(episode.correct)
            if source and source != "verifiable":  # That name is taken, by the two above.
                values[metric_names.DATASET_REWARD.format(DATASET=source)].append(episode.reward)
                values[metric_names.DATASET_CORRECT_RATE.format(DATASET=source)].append(episode.correct)
            for part, score in episode.parts.items():
                values[metric_names.PART_SCORE.format(PART=part)].append(score)
                if "/" not in part:
                    values[metric_names.VERIFIER_PASS_RATE.format(VERIFIER=part)].append(score >= 1)
    return {name: fmean(of_episodes) for name, of_episodes in values.items()}

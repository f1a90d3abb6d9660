"""Metrics of a step's rollouts, under open-instruct's names where it has one."""

from collections import Counter, defaultdict
from statistics import fmean

from olmo_rl import metric_names
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.types import NON_FINITE_LOGPROB


def batch_metrics(rollouts: StepRollouts) -> dict[str, float]:
    """Rewards and lengths are those of everything sampled, before filtering; staleness is that of the batch."""
    groups = rollouts.trained + rollouts.filtered + rollouts.failed
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [len(episode.completion.tokens) for episode in episodes]
    batch = [episode for group in rollouts.trained for episode in group.episodes]
    versions = [episode.completion.versions for episode in batch if episode.completion.versions] or [(0,)]
    staleness = [rollouts.step - 1 - spanned[0] for spanned in versions]
    faults = Counter(episode.fault for episode in episodes)
    correct_by_source: dict[str, list[bool]] = defaultdict(list)
    for group in groups:
        correct_by_source[group.prompt.source] += [episode.correct for episode in group.episodes]
    return {
        metric_names.REWARD: fmean(episode.reward for episode in episodes),
        metric_names.VERIFIER_REWARD: fmean(episode.verifier_reward for episode in episodes),
        metric_names.CORRECT_RATE: fmean(episode.correct for episode in episodes),
        **{
            metric_names.DATASET_CORRECT_RATE.format(DATASET=source): fmean(c)
            for source, c in correct_by_source.items()
            if source
        },
        metric_names.LENGTH_MEAN: fmean(lengths),
        metric_names.LENGTH_MIN: min(lengths),
        metric_names.LENGTH_MAX: max(lengths),
        metric_names.STOP_RATE: fmean(not episode.completion.truncated for episode in episodes),
        metric_names.GROUPS: len(groups),
        metric_names.FILTERED_GROUPS: len(rollouts.filtered),
        metric_names.FAILED_GROUPS: len(rollouts.failed),
        metric_names.EPISODES: len(episodes),
        metric_names.MASKED_EPISODES: sum(episode.masked is not None for episode in batch),
        metric_names.NON_FINITE_EPISODES: sum(episode.masked == NON_FINITE_LOGPROB for episode in episodes),
        metric_names.STALENESS_MEAN: fmean(staleness),
        metric_names.STALENESS_MAX: max(staleness),
        metric_names.MULTI_VERSION_SHARE: fmean(spanned[0] != spanned[-1] for spanned in versions),
        metric_names.VERIFIER_TIMEOUTS: faults["timeout"],
        metric_names.VERIFIER_CRASHES: faults["crash"],
        metric_names.VERIFIER_ERRORS: faults["error"],
        metric_names.EPOCH: max(group.epoch for group in rollouts.trained),
    }

"""Metrics of a step's rollouts, under open-instruct's names where it has one."""

from collections import Counter, defaultdict
from statistics import fmean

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
        "scores": fmean(episode.reward for episode in episodes),
        "objective/verifiable_reward": fmean(episode.verifier_reward for episode in episodes),
        "objective/verifiable_correct_rate": fmean(episode.correct for episode in episodes),
        **{f"objective/{source}_correct_rate": fmean(c) for source, c in correct_by_source.items() if source},
        "val/sequence_lengths": fmean(lengths),
        "val/sequence_lengths_min": min(lengths),
        "val/sequence_lengths_max": max(lengths),
        "val/stop_rate": fmean(not episode.completion.truncated for episode in episodes),
        "batch/total_prompts": len(groups),
        "batch/filtered_prompts": len(rollouts.filtered),
        "batch/failed_prompts": len(rollouts.failed),
        "batch/episodes": len(episodes),
        "batch/masked_episodes": sum(episode.masked is not None for episode in batch),
        "batch/non_finite_episodes": sum(episode.masked == NON_FINITE_LOGPROB for episode in episodes),
        "batch/staleness_mean": fmean(staleness),
        "batch/staleness_max": max(staleness),
        "batch/multi_version_share": fmean(spanned[0] != spanned[-1] for spanned in versions),
        "verifier/timeouts": faults["timeout"],
        "verifier/crashes": faults["crash"],
        "verifier/errors": faults["error"],
        "epoch": max(group.epoch for group in rollouts.trained),
    }

"""How a mixture of experts spreads its tokens, and how far the learner's routers agree with the engines'."""

import numpy as np

from olmo_rl import metric_names
from olmo_rl.learner.sharded import ShardedModel


def take_routing_metrics(policy: ShardedModel) -> dict[str, float]:
    """Over the passes that were trained on since the last call. Every rank calls it. A dense model has none."""
    if policy.routing_counts is None:
        return {}
    by_rank = policy.ranks.gather(policy.routing_counts.take(), everyone=True)
    load, replayed, disagreed = (np.sum(counts, axis=0) for counts in zip(*by_rank, strict=True))
    if not load.any():
        return {}
    imbalance = load.max(1) / load.mean(1)
    metrics = {metric_names.EXPERT_IMBALANCE: float(imbalance.max())}
    for layer, value in enumerate(imbalance):
        metrics[metric_names.LAYER_IMBALANCE.format(LAYER=layer)] = float(value)
    if replayed.any():
        metrics[metric_names.ROUTING_DISAGREEMENT] = float(disagreed.sum() / replayed.sum())
        metrics[metric_names.REPLAYED_TOKENS] = float(replayed[0])
    return metrics

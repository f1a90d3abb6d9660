"""From scored groups to a step's updates: advantages, what is left out, and each token's weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from olmo_rl.errors import UsageError
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.store.witness import ZERO_ADVANTAGE
from olmo_rl.types import Episode, Group


@dataclass(frozen=True)
class TrainingSequence:
    """One context of an episode. Positions, never token ids, say where the loss is: an EOS in the prompt has none."""

    sample: str
    tokens: np.ndarray
    """Up to and including the last sampled token."""
    spans: list[tuple[int, int]]
    """The start and end of each run of sampled tokens. What lies between them is the environment's."""
    logprobs: np.ndarray
    """The sampler's, for each sampled token."""
    advantages: np.ndarray
    """One for all its sampled tokens, or one for each."""
    weight: float
    """What each sampled token's loss is multiplied by."""
    routes: Sequence[bytes] = ()
    """As in `Completion`."""


@dataclass
class StepPlan:
    updates: list[list[TrainingSequence]] = field(default_factory=list)
    """The sequences of each mini-batch."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The samples that get no pass, with the reason."""
    advantaged_tokens: dict[str, int] = field(default_factory=dict)
    """For each unmasked sample, how many of its tokens have an advantage other than 0."""

    def check_tokens(self, vocab_size: int) -> None:
        for sequences in self.updates:
            for sequence in sequences:
                if not 0 <= sequence.tokens.min() <= sequence.tokens.max() < vocab_size:
                    raise UsageError(f"Sample {sequence.sample} has token ids outside the model's {vocab_size:,}.")


@dataclass(frozen=True)
class _Sample:
    id: str
    prompt: np.ndarray
    episode: Episode
    advantages: np.ndarray

    @property
    def sampled_tokens(self) -> int:
        return len(self.episode.completion.tokens)


def plan_step(
    groups: Sequence[Group],
    advantages: Mapping[str, np.ndarray],
    loss: PolicyLossConfig,
    *,
    mini_batches: int = 1,
    keep_zero_advantage: bool = False,
    max_tokens: int | None = None,
) -> StepPlan:
    """Masked samples and the environment's tokens count in no denominator.

    A sample with zero advantage has no gradient, so it needs no pass, but it stays in the denominator.
    """
    plan, samples = StepPlan(), []
    for group in groups:
        prompt = np.asarray(group.prompt.tokens, np.int32)
        for index, episode in enumerate(group.episodes):
            sample_id = group.sample_id(index)
            if episode.masked:
                plan.skipped[sample_id] = episode.masked
                continue
            sample = _Sample(sample_id, prompt, episode, advantages[sample_id])
            samples.append(sample)
            each_token = np.broadcast_to(sample.advantages != 0, sample.sampled_tokens)
            plan.advantaged_tokens[sample_id] = int(np.count_nonzero(each_token))
            if not sample.advantages.any() and not keep_zero_advantage:
                plan.skipped[sample_id] = ZERO_ADVANTAGE

    for index in range(mini_batches):
        members = samples[index * len(samples) // mini_batches : (index + 1) * len(samples) // mini_batches]
        sequences: list[TrainingSequence] = []
        for sample, denominator in zip(members, _denominators(members, loss, max_tokens), strict=True):
            if sample.id not in plan.skipped and sample.sampled_tokens:
                sequences += _sequences(sample, 1 / denominator)
        plan.updates.append(sequences)
    return plan


def _denominators(samples: Sequence[_Sample], loss: PolicyLossConfig, max_tokens: int | None) -> Sequence[float]:
    """What the summed loss of each sample of an update is divided by."""
    if loss.average == "token":
        return [sum(sample.sampled_tokens for sample in samples)] * len(samples)
    if loss.average == "sequence":
        return [len(samples) * sample.sampled_tokens for sample in samples]
    if loss.denominator is not None:
        return [loss.denominator] * len(samples)
    if max_tokens is None:
        raise UsageError("These batches do not say their token limit: set train_module.loss.denominator.")
    # Dr. GRPO (arXiv 2503.20783): how long the other replies are must not change what a token weighs.
    return [len(samples) * max_tokens] * len(samples)


def _sequences(sample: _Sample, weight: float) -> Iterator[TrainingSequence]:
    completion = sample.episode.completion
    logprobs = np.asarray(completion.logprobs)
    if not sample.episode.turns:
        # What `Episode.sequences` would give, without making a Python number of each token of a large step.
        tokens = np.concatenate([sample.prompt, np.asarray(completion.tokens, np.int32)])
        spans = [(len(sample.prompt), len(tokens))]
        yield TrainingSequence(sample.id, tokens, spans, logprobs, sample.advantages, weight, completion.routes)
        return
    for context in sample.episode.sequences(sample.prompt.tolist()):
        spans = [(start, end) for start, end in context.spans if end > start]
        if not spans:
            continue
        own = slice(context.first_sampled, context.first_sampled + sum(end - start for start, end in spans))
        advantages = sample.advantages if len(sample.advantages) == 1 else sample.advantages[own]
        tokens = np.asarray(context.tokens[: spans[-1][1]], np.int32)
        yield TrainingSequence(sample.id, tokens, spans, logprobs[own], advantages, weight, completion.routes[own])

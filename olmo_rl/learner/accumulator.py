"""The backward passes between two optimizer steps, and what is known of them."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.learner.batch import Batch
from olmo_rl.learner.sharded import Pass, ShardedModel
from olmo_rl.learner.witness import Witness
from olmo_rl.nn.packing import Packing
from olmo_rl.objectives.losses import TokenLoss
from olmo_rl.types import Visit


@dataclass
class RankResult:
    """What a token loss gave on one rank's passes. Keys are indices into the batch."""

    logprobs: dict[int, np.ndarray] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    metrics: Counter[str] = field(default_factory=Counter)
    """Summed over the rank's targets."""


@dataclass(frozen=True)
class GradientReport:
    """Of all ranks together."""

    is_finite: bool
    culprits: list[str]
    """If it is not finite: the samples that made it so, or all of them if none stands out."""
    visits: list[Visit]


class GradientAccumulator:
    """Adds to the model's gradient pack by pack. Every rank makes the same calls."""

    def __init__(self, policy: ShardedModel, packing: Packing, *, witnessed: bool) -> None:
        self._policy, self._packing, self._witnessed = policy, packing, witnessed
        self._witness = Witness(policy.ranks.dp_rank)
        self.clear()

    def clear(self) -> None:
        self._witness.take()
        self._policy.drop_unfinished_call()
        self.is_finite = True
        """False after a loss that is not finite and belongs to no one sample."""
        self._sample_is_finite: dict[str, bool] = {}

    def add(self, batch: Batch, token_loss: TokenLoss, temperature: float) -> RankResult:
        """Runs this rank's passes forward and backward."""
        result = RankResult()
        for work in self._policy.passes(batch, self._packing):
            output = self._policy.run(work, temperature)
            if not work.members:
                self.backward(batch, work, output.values, output.values * 0)
                continue
            terms, metrics = token_loss(output.values, output.entropy, work.inputs)
            if terms.shape != output.values.shape:
                raise UsageError("A token loss must return one value for each log-prob: the learner sums them.")
            self.backward(batch, work, output.values, terms, metrics.get(metric_names.HELD_BACK_SHARE))
            result.logprobs |= work.split(output.values)
            for index, part in work.split(terms).items():
                result.losses[index] = float(part.sum(dtype=np.float64))
            result.metrics.update({name: float(values.detach().double().sum()) for name, values in metrics.items()})
        return result

    def backward(
        self, batch: Batch, work: Pass, logprobs: Tensor, terms: Tensor, held_back: Tensor | None = None
    ) -> None:
        """Adds the gradient of one pass's summed `terms`."""
        if self._witnessed:
            self._witness.watch(logprobs, work, batch, held_back)
        logprobs.retain_grad()
        self._policy.backward(terms.sum(), is_last=work.is_last)
        slopes = terms if logprobs.grad is None else logprobs.grad
        for index, finite in work.split(terms.isfinite() & slopes.isfinite()).items():
            name = batch.name(index)
            self._sample_is_finite[name] = bool(finite.all()) and self._sample_is_finite.get(name, True)

    def report(self, norm_is_finite: bool) -> GradientReport:
        """Gathers every rank's findings, and empties the witness."""
        own_visits = [dataclasses.astuple(visit) for visit in self._witness.take()]
        # A call that failed part of the way has visits whose gradient never arrived: no step may be taken on them.
        own = (
            self.is_finite and norm_is_finite and not self._policy.awaits_all_reduce,
            self._sample_is_finite,
            own_visits,
        )
        is_finite = True
        samples: set[str] = set()
        culprits: set[str] = set()
        visits = []
        for rank_is_finite, sample_is_finite, rank_visits in self._policy.ranks.gather(own):
            is_finite &= rank_is_finite
            samples.update(sample_is_finite)
            culprits.update(name for name, finite in sample_is_finite.items() if not finite)
            visits += [Visit(*fields) for fields in rank_visits]
        if is_finite and not culprits:
            return GradientReport(True, [], visits)
        return GradientReport(False, sorted(culprits or samples), [])

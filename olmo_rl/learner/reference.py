"""The reference policy of a KL term. A run whose KL weight is 0 builds none."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from olmo_core.config import Config
from torch import Tensor

from olmo_rl.errors import UsageError
from olmo_rl.learner.batch import Batch
from olmo_rl.learner.core import Learner
from olmo_rl.learner.loading import copy_into
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.nn.lora import adapters_off
from olmo_rl.nn.packing import Packing
from olmo_rl.types import Datum


@dataclass
class ReferenceConfig(Config):
    """Under LoRA the reference is the policy with its adapters off. Otherwise it is a copy of the starting model.

    reference_logprobs = ReferenceConfig().build(learner).forward(data)
    """

    update_every: int | None = None
    """Move the copy towards the policy every this many steps. Unset, it stays frozen."""
    update_rate: float = 0.6
    """An update makes the copy `update_rate * policy + (1 - update_rate) * copy`."""
    pack_tokens: int | None = None
    """The most tokens in one of its passes, which keep no activations. Unset, it is the learner's `pack_tokens`."""
    pack_sequences: int | None = None
    """Put this fixed number of sequences in each pass, instead of filling a budget of tokens."""

    def validate(self) -> None:
        for name in ("update_every", "pack_tokens", "pack_sequences"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"reference.{name} must be at least 1, or null, not {value}.")
        if not 0 < self.update_rate <= 1:
            raise UsageError(f"reference.update_rate must be above 0 and at most 1, not {self.update_rate}.")
        if self.pack_tokens is not None and self.pack_sequences is not None:
            raise UsageError("Set only one of reference.pack_tokens and reference.pack_sequences.")

    def build(self, learner: Learner) -> "Reference":
        self.validate()
        if self.update_every is not None and learner.model_config.lora is not None:
            raise UsageError("Under LoRA the reference is the frozen base model: remove reference.update_every.")
        return Reference(self, learner)


class Reference:
    """Gives log-probs and never a gradient. Every rank makes the same calls."""

    def __init__(self, config: ReferenceConfig, learner: Learner):
        self.config, self._policy = config, learner.policy
        self._packing = learner.packing
        if config.pack_tokens is not None or config.pack_sequences is not None:
            self._packing = Packing(config.pack_tokens or 1, config.pack_sequences, learner.packing.share)
        self._model = learner.policy
        self._copy: dict[str, Tensor] = {}
        if learner.model_config.lora is None:
            # A moving average needs float32, or its small steps would be rounded away.
            self._model = ShardedModel(learner.model_config, learner.ranks, frozen=config.update_every is None)
            self._copy = {name: parameter.detach() for name, parameter in self._model.parameters.items()}

    def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        """As `Learner.forward`."""
        with nullcontext() if self._copy else adapters_off(self._model.module):
            return self._model.forward(data, self._packing, temperature)

    def logprobs(self, share: Batch, temperature: float) -> dict[int, np.ndarray]:
        """The log-probs at the targets of one rank's share of a step."""
        if self.config.pack_tokens is not None or self.config.pack_sequences is not None:
            (packs,) = self._packing.plan(share.sequences, 1, self._model.module.d_model)
            # Sharded weights are gathered in every pass, so all ranks must make as many.
            passes = max(self._model.ranks.gather(len(packs)))
            share = dataclasses.replace(share, packs=packs + [[] for _ in range(passes - len(packs))])
        with nullcontext() if self._copy else adapters_off(self._model.module):
            return self._model.logprobs(share, self._packing, temperature)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Updates a moving average when it is due. Steps count from 1."""
        if self.config.update_every is not None and step % self.config.update_every == 0:
            for name, tensor in self._copy.items():
                tensor.lerp_(self._policy.parameters[name], self.config.update_rate)

    def state_dict(self) -> dict[str, Any]:
        """Live shards of the copy; under LoRA, nothing."""
        return dict(self._copy)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tensor in self._copy.items():
            copy_into(tensor, state[name])

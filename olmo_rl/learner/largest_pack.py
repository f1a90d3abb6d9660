"""The pack that takes the most memory, run at the start. Replies grow in RL, so it might otherwise come hours in."""

from typing import NamedTuple

import numpy as np
import torch

from olmo_rl.learner.optimizer import optimizer_state
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.learner.sharded import Pass, ShardedModel
from olmo_rl.nn.packing import MAX_REUSE, Pack

MEMORY_ADVICE = (
    "Lower train_module.pack_tokens (a pack holds at least one whole sequence, so data_loader.max_tokens too); set "
    "train_module.ac_config.mode=full; divide each pack with train_module.cp_config.degree; or use more learners, "
    "or --lora-rank."
)


class PackSize(NamedTuple):
    """The limits of a run's packs."""

    rows: int
    keys: int
    """The sequences' lengths together: a flash kernel gets a copy of a shared row's key for each."""

    @classmethod
    def largest(cls, config: LearnerSettings, longest_sequence: int) -> "PackSize":
        rows = max(config.pack_tokens, longest_sequence)
        shares = config.shared_prefix and not config.deterministic
        return cls(rows, max(rows, MAX_REUSE * config.pack_tokens) if shares else rows)

    def pack(self, multiple_of: int) -> Pack:
        """About a hundred replies to one prompt, which reach both limits at once. Every row has a target."""
        prompt = np.zeros(self.keys // (8 * MAX_REUSE), np.int64)
        own_rows = self.rows - len(prompt)
        replies = min((self.keys - own_rows) // max(len(prompt), 1), own_rows, 8 * MAX_REUSE)
        sequences = []
        for number, rows in enumerate(np.array_split(np.arange(own_rows), max(replies, 1))):
            sequences.append(np.concatenate([prompt, np.full(len(rows), number)]))
        first_targets = [0] + [len(prompt)] * (len(sequences) - 1)
        return Pack(sequences, first_targets, share=self.keys > self.rows, multiple_of=multiple_of)


def run_largest_pack(policy: ShardedModel, optim: torch.optim.Optimizer, size: PackSize) -> None:
    """One pass forward and backward, beside the optimizer's state and the gradient of an earlier pass.

    It changes no weight, and leaves no gradient. Every rank calls it.
    """
    optimizer_state(optim, policy.trained)
    for parameter in policy.trained.values():
        parameter.grad = torch.zeros_like(parameter)
    pack = size.pack(policy.ranks.per_pack)
    targets = torch.zeros(len(pack.target_row_array), dtype=torch.int64, device=policy.ranks.device)
    work = Pass([], pack, {"target_tokens": targets})
    try:
        # Under HSDP, a pass that is not its call's last leaves one more gradient behind.
        for is_last in (False, True) if policy.ranks.replicas > 1 else (True,):
            policy.backward(policy.run(work, 1.0).values.sum() * 0, is_last=is_last)
    finally:
        optim.zero_grad()

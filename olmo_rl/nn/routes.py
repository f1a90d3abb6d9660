"""The experts of one pass: those that an engine chose, to replay, and a count of those that were used."""

import numpy as np
import torch
from torch import Tensor

from olmo_rl.nn.packing import Pack


class RoutingCounts:
    """Sums over passes, kept on the device."""

    def __init__(self, layers: int, experts: int, device: torch.device):
        self.load = torch.zeros(layers, experts, dtype=torch.int64, device=device)
        """How many tokens went to each expert of each layer."""
        self.replayed = torch.zeros(layers, dtype=torch.int64, device=device)
        """How many tokens had their experts given."""
        self.disagreed = torch.zeros_like(self.replayed)
        """For how many of those the router would have chosen another set."""

    def add(self, layer: int, own_choice: Tensor, given: Tensor | None) -> None:
        used = own_choice
        if given is not None:
            is_given = given[:, 0] >= 0
            differs = (given.sort().values != own_choice.sort().values).any(1)
            self.replayed[layer] += is_given.sum()
            self.disagreed[layer] += (is_given & differs).sum()
            used = torch.where(given < 0, own_choice, given)
        self.load[layer].index_add_(0, used.flatten(), torch.ones_like(used).flatten())

    def take(self) -> list[np.ndarray]:
        """The load, the replayed and the disagreed, which then start again from 0."""
        taken = []
        for counts in (self.load, self.replayed, self.disagreed):
            taken.append(counts.cpu().numpy().copy())
            counts.zero_()
        return taken


def routes_by_row(pack: Pack, routes: Tensor) -> Tensor:
    """From (target, layer, choice) to (row, layer, choice), with -1 in the rows that predict no target.

    Sequences that share a row share its route: the first one's.
    """
    rows, first_targets = np.unique(pack.target_row_array, return_index=True)
    rows_on_device, targets = torch.from_numpy(np.stack([rows, first_targets])).to(routes.device)
    by_row = routes.new_full((len(pack.tokens), *routes.shape[1:]), -1)
    by_row[rows_on_device] = routes[targets]
    return by_row

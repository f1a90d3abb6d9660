"""Which groups may start, and which form the next batch. Pure state: no threads, clock or I/O.

With B groups a step and staleness bound S there are (S + 1) x B slots. A group admitted at version v has the deadline
v + S. The invariant is that, for every k, the groups due within k more steps fit into those steps; so every group that
is not discarded is trained on by its deadline, and none is dropped for being late.
"""

import dataclasses
import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Any

from olmo_rl.rollout.cursor import PromptCursor


@dataclass(frozen=True, slots=True)
class Ticket:
    """An admitted group's place in the ledger."""

    id: int
    epoch: int
    prompt_index: int
    deadline: int
    """The last version at which it may be trained on."""


class Ledger:
    """A group is admitted, then finished or discarded. A finished group leaves with the batch that takes it."""

    def __init__(self, cursor: PromptCursor, batch_size: int, max_staleness: int, last_step: int | None = None) -> None:
        self.cursor = cursor
        self.batch_size = batch_size
        self.max_staleness = max_staleness
        self.last_step = last_step
        self.version = 0
        self.admitted = 0
        self.pending: dict[int, Ticket] = {}
        """Running and finished groups, oldest first."""
        self._finished: list[int] = []  # A heap of ids.
        self.is_training = False
        """A batch was taken, and its step's weights are not yet published."""
        # Counts by deadline make `ready` cost O(S), however large the batch.
        self._pending_by_deadline: Counter[int] = Counter()
        self._finished_by_deadline: Counter[int] = Counter()

    @property
    def finished(self) -> int:
        return len(self._finished)

    def admit(self) -> list[Ticket]:
        """Fills the free slots, except those of steps that the run will not reach."""
        steps = self.max_staleness + 1
        if self.last_step is not None:
            steps = min(steps, self.last_step - self.version)
        if self.is_training:
            steps -= 1  # The batch in training still holds its slots.
        tickets = []
        while len(self.pending) < steps * self.batch_size:
            place = self.cursor.next(self.version)
            if place is None:
                break
            epoch, prompt_index = place
            ticket = Ticket(self.admitted, epoch, prompt_index, deadline=self.version + self.max_staleness)
            self._add(ticket)
            self.admitted += 1
            tickets.append(ticket)
        return tickets

    def finish(self, group_id: int) -> None:
        """The running group is scored, and worth training on."""
        heapq.heappush(self._finished, group_id)
        self._finished_by_deadline[self.pending[group_id].deadline] += 1

    def discard(self, group_id: int) -> None:
        """The running group is filtered or failed; its slot is free at once."""
        self._pending_by_deadline[self.pending.pop(group_id).deadline] -= 1

    def ready(self) -> bool:
        """Whether the oldest finished groups make a batch that lets every other group meet its deadline."""
        if self.is_training or self.finished < self.batch_size:
            return False
        to_take, left_due = self.batch_size, 0
        for steps_ahead in range(self.max_staleness + 1):
            deadline = self.version + steps_ahead
            taken = min(to_take, self._finished_by_deadline[deadline])
            to_take -= taken
            left_due += self._pending_by_deadline[deadline] - taken
            if left_due > steps_ahead * self.batch_size:
                return False
        return True

    def take(self) -> list[Ticket]:
        """The next batch, oldest first. Its slots stay taken until `publish`."""
        assert self.ready()
        batch = [self.pending.pop(heapq.heappop(self._finished)) for _ in range(self.batch_size)]
        for ticket in batch:
            self._pending_by_deadline[ticket.deadline] -= 1
            self._finished_by_deadline[ticket.deadline] -= 1
        self.is_training = True
        return batch

    def publish(self) -> None:
        """The batch's step is over, skipped or not, and the engines have the next version."""
        assert self.is_training
        del self._pending_by_deadline[self.version], self._finished_by_deadline[self.version]
        self.version += 1
        self.is_training = False

    def state(self) -> dict[str, Any]:
        assert not self.is_training, "a ledger is saved between steps"
        return {
            "version": self.version,
            "admitted": self.admitted,
            "cursor": self.cursor.state(),
            "pending": [dataclasses.astuple(ticket) for ticket in self.pending.values()],
            "finished": sorted(self._finished),
        }

    def load(self, state: dict[str, Any]) -> None:
        """Continues from `state`, on a new ledger."""
        self.version, self.admitted = state["version"], state["admitted"]
        self.cursor.load(state["cursor"])
        for values in state["pending"]:
            self._add(Ticket(*values))
        for group_id in state["finished"]:
            self.finish(group_id)

    def _add(self, ticket: Ticket) -> None:
        self.pending[ticket.id] = ticket
        self._pending_by_deadline[ticket.deadline] += 1

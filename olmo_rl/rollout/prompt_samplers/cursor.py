"""The ledger's cursor for a run with a prompt sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from olmo_rl.errors import RunError, UsageError
from olmo_rl.objectives.plugins import Plugin
from olmo_rl.rollout.cursor import Order, PromptCursor
from olmo_rl.rollout.prompt_samplers.history import GroupResult, PromptHistory, note_result
from olmo_rl.rollout.prompt_samplers.orders import in_order
from olmo_rl.rollout.prompt_samplers.put_off import PutOff
from olmo_rl.types import Group, Prompt

SHUFFLE = "shuffle"
PROMPT_SAMPLERS: dict[str, Callable[..., Any] | None] = {SHUFFLE: None, "in_order": in_order, "put_off": PutOff}
"""The default needs no history, and is the plain `PromptCursor`."""
_MOST_EMPTY_ROUNDS = 1000


class SamplerCursor(PromptCursor):
    """Asks the sampler for a round of prompts, hands those out, and asks again.

    A round may leave prompts out or repeat them. So a group's epoch here counts the earlier draws of its own prompt, as
    it does under plain shuffling too: each draw gets other seeds, and the audit still sees one that is used twice.
    """

    def __init__(
        self,
        sampler: str | Callable[..., Any],
        settings: Mapping[str, Any],
        prompts: Sequence[Prompt],
        order: Order,
        seed: int,
    ) -> None:
        super().__init__(order)
        self._sampler = Plugin(
            "data_loader.prompt_sampler",
            sampler,
            PROMPT_SAMPLERS,
            arguments=("history", "rng"),
            settings=settings,
            settings_key="data_loader.prompt_sampler_settings",
        )
        self._seed = seed
        self._history = PromptHistory(prompts)
        self._rounds = 0
        self._queue: list[int] = []
        """What is left of this round, last first."""

    def next(self, step: int = 0) -> tuple[int, int] | None:
        if self.failure is not None or len(self.retired) == len(self._history):
            return None
        self._history.step = step
        try:
            index = self._next_unretired()
        except (UsageError, RunError) as error:
            # The ledger is in the middle of admitting groups, and must stay fit to be saved.
            self.failure = error
            return None
        self._history.draws[index] += 1
        return self._history.draws[index] - 1, index

    def _next_unretired(self) -> int:
        for _ in range(_MOST_EMPTY_ROUNDS):
            while self._queue:
                if (index := self._queue.pop()) not in self.retired:
                    return index
            self._queue = self._draw_round()[::-1]
        raise self._sampler.mistake("keeps choosing only prompts that data_loader.retire_pass_rate has retired.")

    def _draw_round(self) -> list[int]:
        # Each round has a generator of its own, so a checkpoint needs no generator's state.
        returned = self._sampler(self._history, np.random.default_rng([self._seed, self._rounds]))
        try:
            indices = np.asarray(returned)
        except (TypeError, ValueError):
            indices = np.zeros(0)
        count = len(self._history)
        if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
            raise self._sampler.mistake(f"must return a list of one or more prompt indices, not {returned!r:.80}.")
        if len(outside := indices[(indices < 0) | (indices >= count)]):
            raise self._sampler.mistake(f"chose prompt {outside[0]}, but the indices run from 0 to {count - 1}.")
        self._rounds += 1
        return indices.tolist()

    def note(self, index: int, group: Group, step: int, had_signal: bool) -> None:
        self._history.step = step
        note_result(self._history, index, group, had_signal)

    def state(self) -> dict[str, Any]:
        history = self._history
        own = {
            "name": self._sampler.name,
            "state": self._sampler.state(),
            "rounds": self._rounds,
            "queue": list(self._queue),
            "draws": list(history.draws),
            "results": [(index, results) for index, results in enumerate(history.results) if results],
        }
        # A run that goes back to plain shuffling begins an epoch that no prompt has had.
        return {"epoch": max(history.draws), "position": 0, "retired": sorted(self.retired), "sampler": own}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        history, own = self._history, state.get("sampler")
        if own is None:
            # Until now the run shuffled, and kept no history.
            history.draws = [self.epoch] * len(history)
            for index in self._order[: self.position]:
                history.draws[index] += 1
            self._rounds = self.epoch + 1
            return
        history.draws, self._rounds = list(own["draws"]), own["rounds"]
        for index, results in own["results"]:
            history.results[index] = tuple(GroupResult(*values) for values in results)
        if own["name"] == self._sampler.name:
            self._queue = list(own["queue"])
            self._sampler.load_state(own["state"])

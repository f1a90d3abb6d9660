"""Which prompts a run never solved and which it always did, over all its rollouts."""

import json
from dataclasses import dataclass

from olmo_rl.errors import UsageError
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import read_table
from olmo_rl.types import NO_VERDICT

LISTED = 50
_EXCERPT_CHARACTERS = 160
_COLUMNS = ["prompt_id", "row_id", "source", "messages", "correct", "reward", "masked"]


@dataclass
class PromptResult:
    id: str
    """The row's own, if it has one."""
    source: str
    excerpt: str
    samples: int = 0
    correct: int = 0
    total_reward: float = 0.0

    @property
    def mean_reward(self) -> float:
        return self.total_reward / self.samples


class PromptResults:
    """Each list has the most sampled prompts first. A sample with no verdict counts for nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self._by_id: dict[str, PromptResult] = {}
        for step in folder.rollout_steps():
            try:
                _, table = read_table(folder.rollouts(step), _COLUMNS)
            except UsageError:
                continue  # The audit reports it.
            for row in table.to_pylist():
                if row["masked"] != NO_VERDICT:
                    self._add(row)
        results = sorted(self._by_id.values(), key=lambda result: -result.samples)
        self.sampled = len(results)
        self.never = [result for result in results if result.correct == 0]
        self.always = [result for result in results if result.correct == result.samples]

    def _add(self, row: dict) -> None:
        result = self._by_id.get(row["prompt_id"])
        if result is None:
            messages = json.loads(row["messages"])
            excerpt = messages[-1]["content"][:_EXCERPT_CHARACTERS] if messages else ""
            result = PromptResult(row["row_id"] or row["prompt_id"], row["source"], excerpt)
            self._by_id[row["prompt_id"]] = result
        result.samples += 1
        result.correct += row["correct"]
        result.total_reward += row["reward"]

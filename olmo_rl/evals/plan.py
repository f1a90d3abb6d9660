"""What one evaluation samples: its problems, and every setting that decides their samples."""

import dataclasses
import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.protocol import Sampling
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.types import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalPlan:
    prompts: list[Prompt]
    sampling: Sampling
    samples: int
    seed: int = 0
    version: int | None = None
    """The weight version that must draw every token, if that is known."""
    model: str = ""
    skipped: int = 0
    """Problems that were left out for their length."""
    optional_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """As the evaluation's folder stores them."""
        digest = hashlib.sha256()
        for prompt in self.prompts:
            digest.update(json.dumps([prompt.id, prompt.tokens, prompt.ground_truth, prompt.verifiers]).encode())
        settings = {
            "model": self.model,
            "version": self.version,
            "prompts": digest.hexdigest()[:16],
            "samples": self.samples,
            "seed": self.seed,
        }
        return json.loads(json.dumps(settings | dataclasses.asdict(self.sampling) | self.optional_settings))


def plan_evaluation(
    name: str, dataset: PromptDataset, config: RolloutConfig, sampling: Sampling, samples: int, model: str = ""
) -> EvalPlan:
    """Copies of a problem become more samples of it. Counted apart, they would narrow every interval."""
    reads_columns = config.has_turns or bool(config.rewards.verifiers)
    distinct: dict[str, Prompt] = {}
    copies: Counter[str] = Counter()
    for prompt in dataset:
        columns = {key: value for key, value in prompt.columns.items() if reads_columns and not _counts_rows(key)}
        problem = json.dumps([prompt.messages, prompt.ground_truth, prompt.verifiers, columns], sort_keys=True)
        distinct.setdefault(problem, prompt)
        copies[problem] += 1
    samples *= min(copies.values())
    if len(distinct) < len(dataset):
        log.warning(
            f"The {len(dataset):,} rows of {name} repeat {len(distinct):,} distinct problems. "
            f"Each problem counts once, with {samples} samples."
        )

    optional: dict[str, Any] = {}
    if config.rewards != RewardConfig():
        optional["rewards"] = config.reward_fingerprint()
    if config.has_turns:
        optional["turns"] = config.turn_fingerprint()
    if dataset.renderer.writes_date:
        optional["date"] = dataset.renderer.date
    return EvalPlan(list(distinct.values()), sampling, samples, config.seed, None, model, dataset.skipped, optional)


def _counts_rows(column: str) -> bool:
    """Whether it is a column such as `id` or `sample_index`, in which the copies of a problem differ."""
    return column.lower().rpartition("_")[2] in ("id", "idx", "index", "uid", "uuid")

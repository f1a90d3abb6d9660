"""What is sampled for each step, and how it is scored."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.config import EngineConfig
from olmo_rl.errors import UsageError
from olmo_rl.rewards.config import RewardConfig


@dataclass
class RolloutConfig(Config):
    """What a `RolloutService` samples for each step, on which engines, and how it is scored."""

    prompts_per_step: int = 8
    """Groups in a batch."""
    samples_per_prompt: int = 8
    """Episodes in a group."""
    max_tokens: int = 1024
    """The longest completion."""
    temperature: float = 1.0
    """Used by the engines and the learner alike."""
    top_p: float = 1.0
    """Below 1, the engines' log-probs are no longer the learner's, which biases the loss."""
    stop_strings: list[str] = field(default_factory=list)
    """Texts that end a completion, besides the model's end-of-sequence tokens."""
    max_staleness: int = 1
    """How many steps the weights that began a completion may lag those that train on it. 0 is synchronous."""
    active_sampling: bool = True
    """Replace groups whose rewards are all equal until the batch is full."""
    retire_pass_rate: float | None = None
    """A prompt is not sampled again once at least this share of a group is correct."""
    max_useless_groups: int | None = None
    """The run saves and stops after this many discarded groups in a row. By default, 32 batches' worth."""
    seed: int = 0
    """Seeds the order of prompts and the sampling."""
    engine: EngineConfig = field(default_factory=EngineConfig)
    """The engines that sample."""
    rewards: RewardConfig = field(default_factory=RewardConfig)
    """How completions are scored."""

    def validate(self) -> None:
        self.engine.validate()
        self.rewards.validate()
        for name, least in [
            ("prompts_per_step", 1),
            ("samples_per_prompt", 2),
            ("max_tokens", 1),
            ("max_staleness", 0),
            ("max_useless_groups", 1),
            ("seed", 0),
        ]:
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"data_loader.{name} must be at least {least}, not {value}.")
        if not 0 < self.temperature < math.inf:
            raise UsageError("data_loader.temperature must be above 0: the samples of a group have to differ.")
        for name in ("top_p", "retire_pass_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise UsageError(f"data_loader.{name} must be above 0 and at most 1, not {value}.")
        if self.rewards.overlong_tokens > self.max_tokens:
            raise UsageError("data_loader.rewards.overlong_tokens must not exceed data_loader.max_tokens.")
        if "" in self.stop_strings:
            raise UsageError("data_loader.stop_strings has an empty string, which would end every completion.")

    def check(self, dataset: PromptDataset) -> None:
        """Everything that can be found wrong without a model."""
        self.validate()
        self.engine.check_installed()
        self.rewards.check(dataset.verifier_rows)

    def try_verifiers(self) -> None:
        """Loads the user's verifiers in a worker process, where one that cannot load is found early."""
        functions = {name: v for name, v in self.rewards.verifiers.items() if isinstance(v, str) or not v.model}

        async def start_and_close() -> None:
            scorer = self.rewards.replace(verifiers=functions).build(self.max_tokens)
            try:
                await scorer.start()
            finally:
                await scorer.close()

        if functions:
            # A thread of its own, because a notebook's thread already runs an event loop.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(asyncio.run, start_and_close()).result()

    def fixed_settings(self, dataset: PromptDataset) -> dict[str, Any]:
        """What pending rollouts and the prompt cursor depend on, by config key."""
        names = (
            "prompts_per_step",
            "samples_per_prompt",
            "max_tokens",
            "temperature",
            "top_p",
            "max_staleness",
            "seed",
        )
        return {"dataset": dataset.fingerprint} | {f"data_loader.{name}": getattr(self, name) for name in names}

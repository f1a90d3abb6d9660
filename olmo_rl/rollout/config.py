"""What is sampled for each step, and how it is scored."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.protocol import Sampling
from olmo_rl.envs.environments import Environments
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.objectives.plugins import check_choice
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.fingerprint import settings_fingerprint
from olmo_rl.rollout.prompt_samplers.cursor import PROMPT_SAMPLERS, SHUFFLE, SamplerCursor
from olmo_rl.store.path_fields import PathKind, holds

MAX_EPISODES_IN_FLIGHT = 2**20
_RANGES = {
    "prompts_per_step": (1, MAX_EPISODES_IN_FLIGHT),
    "samples_per_prompt": (1, MAX_EPISODES_IN_FLIGHT),
    "max_tokens": (1, 2**21),
    "max_staleness": (0, 1024),
    "max_useless_groups": (1, math.inf),
    "seed": (0, math.inf),
}


@dataclass
class RolloutConfig(EnvSettings, Config):
    """What a `RolloutService` samples for each step, on which engines, and how it is scored.

    RolloutConfig(prompts_per_step=32, samples_per_prompt=8, max_tokens=4096, max_staleness=4)
    """

    prompts_per_step: int = 8
    """Groups in a batch."""
    samples_per_prompt: int = 8
    """Episodes in a group."""
    max_tokens: int = 1024
    """The longest completion. With several turns, it bounds all that follows the prompt."""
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
    idle_seconds: float = 3600.0
    """The run saves and stops when it has waited this long with no token drawn and nothing scored, at its start too."""
    prompt_sampler: str | Callable[..., Any] = field(
        default=SHUFFLE, metadata=holds(PathKind.FUNCTION, builtin=PROMPT_SAMPLERS)
    )
    """Which prompts come next: `shuffle`, `in_order`, `put_off` (those always or never solved), or `file.py:name`."""
    prompt_sampler_settings: dict[str, Any] = field(default_factory=dict)
    """The prompt sampler's own keyword arguments, such as `revisit` for `put_off`."""

    def validate(self) -> None:
        check_field_types(self, "data_loader")
        self.engine.validate()
        self.rewards.validate()
        EnvSettings.validate(self)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise UsageError(f"data_loader.{name} must be at least {least}, not {value}.")
            if value is not None and value > most:
                raise UsageError(f"data_loader.{name} must be at most {most:,}, not {value:,}.")
        in_flight = (self.max_staleness + 1) * self.prompts_per_step * self.samples_per_prompt
        if in_flight > MAX_EPISODES_IN_FLIGHT:
            raise UsageError(
                f"(max_staleness + 1) x prompts_per_step x samples_per_prompt is {in_flight:,} episodes under way at "
                f"once, and the limit is {MAX_EPISODES_IN_FLIGHT:,}. Lower one of these settings of data_loader."
            )
        if not 0 < self.idle_seconds < 1e9:
            raise UsageError(f"data_loader.idle_seconds must be above 0 and below 1e9, not {self.idle_seconds}.")
        if not 0 < self.temperature < math.inf:
            raise UsageError("data_loader.temperature must be above 0: the samples of a group have to differ.")
        for name in ("top_p", "retire_pass_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise UsageError(f"data_loader.{name} must be above 0 and at most 1, not {value}.")
        if self.rewards.overlong_tokens > self.max_tokens:
            raise UsageError("data_loader.rewards.overlong_tokens must not exceed data_loader.max_tokens.")
        if "" in self.stop_strings:
            raise UsageError("data_loader.stop_strings has an empty string, which would end every completion.")
        check_choice("data_loader.prompt_sampler", self.prompt_sampler, PROMPT_SAMPLERS)
        if self.prompt_sampler == SHUFFLE and self.prompt_sampler_settings:
            raise UsageError("data_loader.prompt_sampler_settings is set, but the sampler `shuffle` has no settings.")
        if self.samples_per_prompt == 1 and (self.active_sampling or self.prompt_sampler == "put_off"):
            raise UsageError(
                "data_loader.samples_per_prompt must be at least 2 for active sampling or `put_off`, which compare the "
                "samples of a prompt. For one sample, set --no-active-sampling and train_module.advantages=batch."
            )

    def cursor(self, dataset: PromptDataset) -> PromptCursor:
        """At the start of the data."""
        order = functools.partial(dataset.order, self.seed)
        if self.prompt_sampler == SHUFFLE:
            return PromptCursor(order)
        return SamplerCursor(self.prompt_sampler, self.prompt_sampler_settings, dataset, order, self.seed)

    def check(self, dataset: PromptDataset) -> None:
        """Everything that can be found wrong without a model."""
        self.validate()
        self.engine.check_installed()
        self.rewards.check_dataset(dataset)
        Environments(self, self.rewards.code).check_rows(dataset.rows())
        trial = self.cursor(dataset)
        trial.next()
        if trial.failure is not None:
            raise trial.failure

    def sampling(self, renderer: PromptRenderer, model_stops: tuple[int, ...]) -> Sampling:
        """A reply ends at the model's own stop tokens, at the template's end of turn, and at `stop_strings`."""
        stop_strings = (*self.stop_strings, *renderer.stop_strings)
        return Sampling(self.max_tokens, self.temperature, self.top_p, renderer.stop_tokens(model_stops), stop_strings)

    def reward_fingerprint(self) -> str:
        return settings_fingerprint(self.rewards.without_plumbing())

    def turn_fingerprint(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(EnvSettings)}
        del values["tool_workers"]  # It changes no episode.
        return settings_fingerprint(EnvSettings(**values))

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
        settings: dict[str, Any] = {"dataset": dataset.fingerprint}
        for name in names:
            settings[f"data_loader.{name}"] = getattr(self, name)
        # By name alone, so that the file may move or be mended.
        settings["data_loader.env"] = ", ".join(path.rpartition(":")[2] for path in self.env_paths.values())
        settings["data_loader.tools"] = ", ".join(
            [*sorted(self.tool_paths), *["an MCP server"] * len(self.mcp_servers)]
        )
        return settings

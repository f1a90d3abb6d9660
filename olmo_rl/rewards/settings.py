"""The part of `RewardConfig` that a scorer needs. It is apart because importing OLMo-core's `Config` takes seconds."""

import math
from dataclasses import dataclass

from olmo_rl.errors import UsageError


@dataclass
class RewardSettings:
    scale: float = 1.0
    """Multiplies the verifiers' scores, so it is the reward for a right answer."""
    require_format: bool = False
    """Gives no reward unless </think> is followed by an <answer> element."""
    format_reward: float = 0.0
    """Added, unscaled, when </think> is followed by an <answer> element."""
    mask_truncated: bool = False
    """Leaves completions that reach the token limit out of the loss."""
    truncated_reward: float | None = None
    """The reward of a completion that reaches the token limit, which is then never correct. By default it is graded."""
    overlong_tokens: int = 0
    """DAPO's soft length penalty rises from 0 over this many tokens before the limit. 0 turns it off."""
    overlong_penalty: float = 1.0
    """What that penalty subtracts at the limit, unscaled."""
    workers: int | None = None
    """The most verifier processes. By default half the cores, from 2 to 16."""
    timeout: float = 5.0
    """Seconds for the verifiers of one sample."""
    memory_mb: int = 2048
    """Memory for a verifier process, beyond what loading the verifiers takes."""

    def validate(self) -> None:
        for name, least in (("workers", 1), ("timeout", 0.01), ("memory_mb", 256), ("overlong_tokens", 0)):
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise UsageError(f"The reward's {name} must be at least {least}, not {value}.")
        for name in ("scale", "format_reward", "truncated_reward", "overlong_penalty"):
            if not math.isfinite(getattr(self, name) or 0):
                raise UsageError(f"The reward's {name} must be a finite number, not {getattr(self, name)}.")

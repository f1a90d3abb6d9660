"""The settings that a scorer needs. They are apart from `RewardConfig` because importing OLMo-core takes seconds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from olmo_rl.errors import UsageError
from olmo_rl.rewards.protocol import Verifier
from olmo_rl.store.path_fields import PathKind, holds

Implementation = str | Callable[..., Any] | Verifier
"""A verifier's code: its name or import path, or the object itself."""


@dataclass
class CodeSettings:
    """How `code` and `code_stdio` run a program's tests.

    RewardConfig(code=CodeSettings(pass_threshold=0.99, cpu_seconds=1))
    """

    pass_threshold: float = 0.0
    """The score is the share of tests passed, or 0 if that is below this."""
    cpu_seconds: float = 10.0
    """CPU time for one test. A program may sleep for as long again."""
    time_penalty: bool = False
    """A passed test counts only by the share of `cpu_seconds` that it left unused."""
    memory_mb: int = 1024
    """A program's address space."""
    url: str | None = None
    """A service in open-instruct's protocol, such as "http://host:1234/test_program", in place of the sandbox."""
    unconfined: bool = False
    """Runs programs even where Landlock or seccomp is missing. They can then do whatever your account can."""

    def validate(self) -> None:
        _check_ranges(self, "code.", pass_threshold=(0, 1), cpu_seconds=(0.01, 3600), memory_mb=(64, 1 << 20))
        check_url("The reward's code.url", self.url)


@dataclass
class JudgeSettings:
    """The model that judges replies, behind an OpenAI-compatible endpoint.

    RewardConfig(judge=JudgeSettings("Qwen/Qwen3-32B", url="http://127.0.0.1:8000/v1"))
    """

    model: str | None = None
    """The name by which the endpoint knows it."""
    url: str | None = None
    """Such as "http://host:8000/v1". By default $OLMO_RL_JUDGE_URL, or else $HOSTED_VLLM_API_BASE."""
    api_key_env: str = "OLMO_RL_JUDGE_API_KEY"
    """The environment variable that holds the endpoint's key, if it needs one."""
    max_tokens: int = 2048
    """The judge's longest reply."""
    context_tokens: int = 32768
    """The judge's context. A longer request loses the middle of the prompt and of the reply, never its reference."""
    temperature: float = 0.0
    """Of the judge's reply."""
    timeout: float = 600.0
    """Seconds for one request."""
    concurrency: int = 64
    """The most requests under way at once."""
    attempts: int = 4
    """Requests for one sample before it is given no verdict. The pause between them doubles."""
    outage_seconds: float = 900.0
    """The run saves and stops once the judge has given no verdict for this long. It waits as long at the start."""

    def validate(self) -> None:
        _check_ranges(
            self,
            "judge.",
            max_tokens=(1, math.inf),
            context_tokens=(self.max_tokens + 256, math.inf),
            temperature=(0, 2),
            timeout=(0.01, math.inf),
            concurrency=(1, 1000),
            attempts=(1, 100),
            outage_seconds=(0, math.inf),
        )
        check_url("The reward's judge.url", self.url)


@dataclass
class VerifierSettings:
    function: Implementation | None = field(default=None, metadata=holds(PathKind.FUNCTION))
    """A function or class as "module:name" or "file.py:name", an entry point, or a built-in verifier; in Python also
    the object itself. By default, the built-in verifier or entry point with this verifier's own name."""
    model: str | None = field(default=None, metadata=holds(PathKind.MODEL))
    """Or else a reward model: a folder or hub name that `AutoModelForSequenceClassification` loads."""
    weight: float = 1.0
    """Multiplies its score in the sum over a row's verifiers."""
    device: str = "cpu"
    """Where a reward model runs, such as "cuda:7"."""
    judge_prompt: str | None = None
    """Or else what to ask the judge: text with {completion}, and perhaps {prompt}, {ground_truth} or a {column}."""
    score_range: tuple[float, float] = (1.0, 10.0)
    """The lowest and highest mark that `judge_prompt` allows. The score is the mark divided by the highest."""

    def check(self, name: str) -> None:
        if not math.isfinite(self.weight):
            raise UsageError(f"The weight of the verifier '{name}' must be a finite number, not {self.weight}.")
        given = [key for key in ("function", "model", "judge_prompt") if getattr(self, key) is not None]
        if len(given) > 1:
            raise UsageError(f"The verifier '{name}' has both a {given[0]} and a {given[1]}. Give one.")
        if self.judge_prompt is None:
            if tuple(self.score_range) != VerifierSettings.score_range:
                raise UsageError(f"The verifier '{name}' has a score_range, which needs a judge_prompt.")
        elif "{completion}" not in self.judge_prompt:
            raise UsageError(f"The judge_prompt of the verifier '{name}' must have {{completion}} in its text.")
        lowest, highest = self.score_range
        if not -math.inf < lowest < highest < math.inf or highest <= 0:
            raise UsageError(f"The score_range of the verifier '{name}' must rise, and end above 0, as [1, 10] does.")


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
    """The most verifier processes, and the most programs under test at once. By default half the cores, 2 to 16."""
    timeout: float = 5.0
    """Seconds for one verifier on one sample. Code and judges have limits of their own."""
    memory_mb: int = 2048
    """Memory for a verifier process, beyond what loading the verifiers takes."""
    load_timeout: float = field(default=60.0, kw_only=True)
    """Seconds that loading the verifiers may spend waiting. While it computes, it may take ten times as long."""
    concurrency: int = field(default=64, kw_only=True)
    """The most samples that one asynchronous verifier has under way at once."""
    on_fault: Literal["mask", "zero"] = field(default="mask", kw_only=True)
    """A sample with no verdict is left out of the loss and of its group's mean, or with "zero" trained on as 0."""
    code: CodeSettings = field(default_factory=CodeSettings, kw_only=True)
    """For `code` and `code_stdio`."""
    judge: JudgeSettings = field(default_factory=JudgeSettings, kw_only=True)
    """For `general-quality`, `general-quality_ref` and each `judge_prompt`."""

    def validate(self) -> None:
        _check_ranges(
            self,
            "",
            workers=(1, 1024),
            timeout=(0.01, math.inf),
            memory_mb=(256, math.inf),
            overlong_tokens=(0, math.inf),
            load_timeout=(0.01, math.inf),
            concurrency=(1, math.inf),
        )
        for name in ("scale", "format_reward", "truncated_reward", "overlong_penalty"):
            if not math.isfinite(getattr(self, name) or 0):
                raise UsageError(f"The reward's {name} must be a finite number, not {getattr(self, name)}.")
        if self.on_fault not in ("mask", "zero"):
            raise UsageError(f"The reward's on_fault must be 'mask' or 'zero', not {self.on_fault!r}.")
        self.code.validate()
        self.judge.validate()


def check_url(setting: str, url: str | None) -> None:
    if url is None:
        return
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise UsageError(f"{setting} must be an address that begins with http:// or https://, not {url!r}.")


def _check_ranges(settings: object, prefix: str, **ranges: tuple[float, float]) -> None:
    for name, (least, most) in ranges.items():
        value = getattr(settings, name)
        if value is not None and not (least <= value <= most and math.isfinite(value)):
            limit = f" and at most {most}" if most < math.inf else ""
            raise UsageError(f"The reward's {prefix}{name} must be at least {least}{limit}, not {value}.")

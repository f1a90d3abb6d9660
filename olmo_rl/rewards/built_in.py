"""The built-in verifiers, by name. Their code is imported only where a row needs it."""

from typing import Any, NamedTuple


class TextVerifier(NamedTuple):
    """A plain function of (completion, ground_truth), which runs in a worker process."""

    function: str
    row_check: str | None = None
    """A function of the ground truth that raises ValueError if no completion could be graded against it."""


TEXT = {
    "math": TextVerifier("olmo_rl.rewards.grading:math"),
    "gsm8k": TextVerifier("olmo_rl.rewards.grading:gsm8k"),
    "exact": TextVerifier("olmo_rl.rewards.grading:exact"),
    "format": TextVerifier("olmo_rl.rewards.grading:think_format"),
    "ifeval": TextVerifier("olmo_rl.rewards.ifeval:ifeval", "olmo_rl.rewards.ifeval:check_ifeval"),
    "ifeval_old": TextVerifier("olmo_rl.rewards.ifeval:ifeval_old", "olmo_rl.rewards.ifeval:check_ifeval_old"),
    "reasoning-gym": TextVerifier(
        "olmo_rl.rewards.reasoning_gym:score_entry", "olmo_rl.rewards.reasoning_gym:check_entry"
    ),
    "passthrough": TextVerifier("olmo_rl.rewards.built_in:passthrough"),
}
CODE = ("code", "code_stdio")
JUDGES = ("general-quality", "general-quality_ref")

BUILT_IN = (*TEXT, *CODE, *JUDGES)


def passthrough(completion: str, ground_truth: Any) -> float:
    """For rows whose environment gives the reward."""
    return 0.0

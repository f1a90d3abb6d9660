"""Settings that a stored run depends on."""

from typing import Any

from olmo_rl.errors import UsageError

_MAY_GROW = ("data_loader.max_tokens",)
"""Completions under way fit a higher limit too, so a run can train in stages of length."""


def check_settings(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuses to resume if any differs. Both are by config key."""
    changes = []
    for key, was in saved.items():
        now = current.get(key, was)
        if now == was or (key in _MAY_GROW and now > was):
            continue
        if key == "dataset":
            changes.append("dataset (other prompts or answers, or another template)")
        else:
            changes.append(f"{key} ({was!r}, now {now!r})")
    if changes:
        raise UsageError(
            f"This run cannot resume with changed settings: {'; '.join(changes)}. "
            "Change them back, or choose another --save-folder."
        )

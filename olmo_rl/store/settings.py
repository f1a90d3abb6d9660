"""Settings that a stored run depends on."""

from typing import Any

from olmo_rl.errors import UsageError


def check_settings(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuses to resume if any differs. Both are by config key."""
    changes = [
        "dataset (other prompts, or another template)" if key == "dataset" else f"{key} ({was!r}, now {current[key]!r})"
        for key, was in saved.items()
        if was != current.get(key, was)
    ]
    if changes:
        raise UsageError(
            f"This run cannot resume with changed settings: {'; '.join(changes)}. "
            "Change them back, or choose another --save-folder."
        )

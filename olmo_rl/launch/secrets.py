"""Which of a workspace's secrets a job gets. Only their names are ever read."""

from collections.abc import Sequence

from olmo_rl.errors import UsageError, suggest
from olmo_rl.launch.packages import uses_wandb
from olmo_rl.run.config import BaseRunConfig


def customary_variables(config: BaseRunConfig) -> list[str]:
    """Those that the job can use and the config does not set. Beaker's own token lets it show its progress."""
    variables = ["HF_TOKEN", "BEAKER_TOKEN"]
    if _needs_wandb_key(config):
        variables.append("WANDB_API_KEY")
    return [variable for variable in variables if variable not in config.launch.secrets]


def find_secrets(config: BaseRunConfig, user: str, known: Sequence[str]) -> dict[str, str]:
    """The secret of each customary variable that has one: by Ai2's convention `USER_VARIABLE`, or else `VARIABLE`.

    Refuses a job for which a secret that it needs is not among those `known` to the workspace.
    """
    by_lower_case = {name.lower(): name for name in known}  # Beaker ignores letter case.
    for variable, secret in config.launch.secrets.items():
        if secret.lower() not in by_lower_case:
            raise UsageError(
                f"The workspace lacks the secret that launch.secrets.{variable} names. "
                f"Store it with `beaker secret write`. {suggest(secret, known) if known else ''}"
            )
    found = {}
    for variable in customary_variables(config):
        name = by_lower_case.get(f"{user}_{variable}".lower()) or by_lower_case.get(variable.lower())
        if name is not None:
            found[variable] = name
        elif variable == "WANDB_API_KEY":
            raise UsageError(
                f"W&B is on, but the job has no key. Store it with `beaker secret write {user}_WANDB_API_KEY`, or "
                "name another secret with --launch.secrets.WANDB_API_KEY=SECRET_NAME."
            )
    return found


def _needs_wandb_key(config: BaseRunConfig) -> bool:
    return uses_wandb(config) and config.launch.env.get("WANDB_MODE") not in ("offline", "disabled")

"""The arguments that choose and change a config, for every command that takes a recipe."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olmo_rl.errors import UsageError, suggest
from olmo_rl.notices import NOTICE
from olmo_rl.recipes.catalog import KNOCK_ON_DEFAULTS, RECIPES, load_recipe

if TYPE_CHECKING:
    from olmo_rl.run.config import BaseRunConfig

log = logging.getLogger(__name__)

SHORT_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--save-folder": ("trainer.save_folder", {"metavar": "D"}),
    "--model": ("model.name", {"metavar": "NAME"}),
    "--data": ("dataset.sources", {"metavar": "F", "action": "append"}),
    "--steps": ("trainer.max_duration.value", {"metavar": "N", "type": int}),
    "--seed": ("data_loader.seed", {"metavar": "N", "type": int}),
    "--max-tokens": ("data_loader.max_tokens", {"metavar": "N", "type": int}),
    "--max-staleness": ("data_loader.max_staleness", {"metavar": "N", "type": int}),
    "--save-every": ("trainer.callbacks.checkpointer.save_interval", {"metavar": "N", "type": int}),
    "--lora-rank": ("model.lora.rank", {"metavar": "N", "type": int}),
    "--no-active-sampling": ("data_loader.active_sampling", {"action": "store_false", "default": None}),
}


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"{', '.join(RECIPES)}; or a .yaml, .json or .py file")
    add_setting_flags(parser)


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("settings", "Any key of the config can be set as --dotted.key=value.")
    for flag, (key, options) in SHORT_FLAGS.items():
        flags.add_argument(flag, dest=key, help=f"sets {key}", **options)


def recipe_file(args: argparse.Namespace) -> Path | None:
    """None for a built-in recipe."""
    path = Path(args.recipe)
    return path if path.suffix and path.is_file() else None


def changed_settings(args: argparse.Namespace) -> list[tuple[str, Any]]:
    """The dotted keys that the command line sets, with their values."""
    from olmo_rl.run.overrides import parse_flags

    changes: list[tuple[str, Any]] = []
    flag_of_key = {}
    for flag, (key, _) in SHORT_FLAGS.items():
        if vars(args)[key] is not None:
            changes.append((key, vars(args)[key]))
            flag_of_key[key] = flag
    if "trainer.max_duration.value" in flag_of_key:
        changes.append(("trainer.max_duration.unit", "steps"))
    for key, value in parse_flags(args.overrides):
        if "-" in key.split(".")[0]:
            raise UsageError(f"There is no flag --{key}. {suggest(f'--{key}', [*SHORT_FLAGS, '--dry-run'])}")
        if key in flag_of_key and str(vars(args)[key]) != value:
            log.warning(f"{flag_of_key[key]} and --{key} set the same key, and --{key} wins.")
        changes.append((key, value))
    return changes


def resolve_config(
    args: argparse.Namespace, *, validate: bool = True, recipe: "BaseRunConfig | None" = None
) -> "BaseRunConfig":
    """`recipe` is the config that `args.recipe` names, if the caller has loaded it."""
    from olmo_rl.run.idle_settings import warn_of_idle_settings
    from olmo_rl.run.overrides import override

    changes = changed_settings(args)
    recipe = recipe or load_recipe(args.recipe)
    config = override(recipe, _knock_on_defaults(args.recipe, changes))
    config = override(config, changes)
    if validate:
        config.validate()
        warn_of_idle_settings(config, built_in_recipe(args))
    return config


def built_in_recipe(args: argparse.Namespace) -> "BaseRunConfig | None":
    """None for a recipe of the user's, all of whose settings are their own."""
    return load_recipe(args.recipe) if args.recipe.lower() in RECIPES else None


def _knock_on_defaults(recipe: str, changes: list[tuple[str, Any]]) -> dict[str, Any]:
    """The recipe's other defaults that these changes move. Each that stands is announced."""
    moved: dict[str, Any] = {}
    for cause, defaults in KNOCK_ON_DEFAULTS.get(recipe.lower(), {}).items():
        if any(key.startswith(cause) and value != "null" for key, value in changes):
            moved |= defaults
            for key, value in defaults.items():
                if key not in dict(changes):
                    log.log(NOTICE, f"With {cause} set, the default of {key} in '{recipe}' is {json.dumps(value)}.")
    return moved

"""The arguments that choose and change a config, for every command that takes a recipe."""

import argparse
from typing import TYPE_CHECKING, Any

from olmo_rl.errors import UsageError, suggest
from olmo_rl.recipes.catalog import KNOCK_ON_DEFAULTS, RECIPES, load_recipe

if TYPE_CHECKING:
    from olmo_rl.run.config import BaseRunConfig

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
    flags = parser.add_argument_group("settings", "Any key of the config can be set as --dotted.key=value.")
    for flag, (key, options) in SHORT_FLAGS.items():
        flags.add_argument(flag, dest=key, help=f"sets {key}", **options)


def resolve_config(args: argparse.Namespace, *, validate: bool = True) -> "BaseRunConfig":
    from olmo_rl.run.overrides import override, parse_flags

    changes: list[tuple[str, Any]] = [(key, v) for key, _ in SHORT_FLAGS.values() if (v := vars(args)[key]) is not None]
    if vars(args)["trainer.max_duration.value"] is not None:
        changes.append(("trainer.max_duration.unit", "steps"))
    for key, value in parse_flags(args.overrides):
        if "-" in key.split(".")[0]:
            raise UsageError(f"There is no flag --{key}. {suggest(f'--{key}', [*SHORT_FLAGS, '--dry-run'])}")
        changes.append((key, value))
    config = load_recipe(args.recipe)
    for cause, defaults in KNOCK_ON_DEFAULTS.get(args.recipe.lower(), {}).items():
        if any(key.startswith(cause) and value != "null" for key, value in changes):
            config = override(config, defaults)
    config = override(config, changes)
    if validate:
        config.validate()
    return config

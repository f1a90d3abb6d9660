"""Train a recipe. Run again on the same folder, it resumes."""

import argparse

from olmo_rl.cli.recipe_arguments import add_recipe_arguments, built_in_recipe, resolve_config
from olmo_rl.cli.supervise import supervise

EXAMPLE = "olmo-rl train quickstart --steps 10 --train_module.optim.lr=1e-5"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config as JSON, and load no model")


def run(args: argparse.Namespace) -> int:
    from olmo_rl.run.config_file import config_json

    if args.dry_run:
        print(config_json(resolve_config(args)))
        return 0
    config = resolve_config(args, validate=False)
    config.validate()
    from olmo_rl.run.start import train

    return supervise(lambda callbacks: train(config, callbacks, built_in_recipe(args)))

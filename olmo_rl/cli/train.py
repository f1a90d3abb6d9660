"""Train a recipe. Run again on the same folder, it resumes."""

import argparse

from olmo_rl.cli.recipe_arguments import add_recipe_arguments, resolve_config
from olmo_rl.cli.supervise import supervise

EXAMPLE = "olmo-rl train quickstart --steps 10 --train_module.optim.lr=1e-5"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config as JSON, and load no model")


def run(args: argparse.Namespace) -> int:
    config = resolve_config(args)
    from olmo_rl.run.config_file import config_json
    from olmo_rl.run.start import fit

    if args.dry_run:
        print(config_json(config))
        return 0
    return supervise(lambda callbacks: fit(config, type(config).build, callbacks))

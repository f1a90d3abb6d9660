"""Try each link that a recipe's run needs on this machine, and name the first that fails."""

import argparse

from olmo_rl.cli.recipe_arguments import add_recipe_arguments, resolve_config

EXAMPLE = """olmo-rl doctor one-gpu
  python -m olmo_rl.distributed.torchrun --nproc-per-node=4 -m olmo_rl doctor qwen3-4b-dapo-math"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = resolve_config(args)
    from olmo_rl.doctor.chain import try_links
    from olmo_rl.doctor.links import Examination

    examination = Examination(config)
    return try_links(examination.links(), examination.close)

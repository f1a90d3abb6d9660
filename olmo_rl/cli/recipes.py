"""List the built-in recipes."""

import argparse

from olmo_rl.recipes.catalog import RECIPES

EXAMPLE = "olmo-rl recipes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    for name, (_, purpose) in RECIPES.items():
        print(f"{name:{max(map(len, RECIPES))}}  {purpose}")

"""Try a GPU job on this machine: its training step at full size, with no GPU, weights or network."""

import argparse
import json
import sys

from olmo_rl.cli.recipe_arguments import add_recipe_arguments, recipe_file, resolve_config
from olmo_rl.errors import UsageError

EXAMPLE = "olmo-rl rehearse olmo3-7b-math --train_module.pack_tokens=16384"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = resolve_config(args, validate=False)
    from olmo_rl.rehearsal.report import rehearse

    rehearsal = rehearse(config, recipe_file(args))
    for check in rehearsal.checks:
        if check.name == "settings" and check.status == "failed":
            raise UsageError(check.detail)
    for line in rehearsal.lines():
        print(line, file=sys.stderr)
    print("The job passes its rehearsal." if rehearsal.ok else "The job would fail.", file=sys.stderr)
    print(json.dumps(rehearsal.to_json(), indent=2))
    return 0 if rehearsal.ok else 1

"""Start a new run from a checkpoint, with its optimizer and its place in the data."""

import argparse
import os
from pathlib import Path

from olmo_rl.cli.recipe_arguments import add_setting_flags, changed_settings
from olmo_rl.cli.supervise import supervise
from olmo_rl.errors import UsageError

EXAMPLE = "olmo-rl branch runs/tiny/step20 --save-folder runs/tiny-slower --train_module.optim.lr=1e-3"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="a step{N} folder, or a run for its last")
    add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    changes = changed_settings(args)
    save_folder = dict(changes).get("trainer.save_folder")
    if save_folder is None:
        raise UsageError("Give the branch a folder of its own with --save-folder.")
    if "://" in save_folder:
        raise UsageError(f"A branch needs a local --save-folder, and {save_folder} is a URL.")

    from olmo_rl.run.branch import Branch
    from olmo_rl.run.overrides import override
    from olmo_rl.run.start import start_run

    branch = Branch(args.checkpoint, Path(save_folder))
    config = override(branch.config(), changes)
    config.validate()
    if os.environ.get("RANK", "0") == "0":  # The other ranks wait for this one as the run starts.
        branch.create()
    return supervise(lambda callbacks: start_run(config, callbacks))

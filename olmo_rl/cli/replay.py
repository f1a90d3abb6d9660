"""Train again from a run's recorded rollouts, with no engine."""

import argparse
from pathlib import Path

from olmo_rl.cli.supervise import supervise
from olmo_rl.errors import UsageError

EXAMPLE = "olmo-rl replay runs/tiny --save-folder runs/tiny-cispo --train_module.loss.name=cispo"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder to replay")
    parser.add_argument("--save-folder", metavar="D", required=True, help="the replay's own folder")


def run(args: argparse.Namespace) -> int:
    if "://" in args.save_folder:
        raise UsageError(f"A replay needs a local --save-folder, and {args.save_folder} is a URL.")

    from olmo_rl.run.overrides import parse_flags
    from olmo_rl.run.replay import replay

    save_folder = Path(args.save_folder)
    return supervise(lambda callbacks: replay(args.run, save_folder, parse_flags(args.overrides), callbacks))

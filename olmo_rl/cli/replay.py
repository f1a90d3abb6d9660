"""Train again from a run's recorded rollouts, with no engine."""

import argparse
from pathlib import Path

from olmo_rl.cli.supervise import supervise

EXAMPLE = "olmo-rl replay runs/tiny --save-folder runs/tiny-cispo --train_module.loss.name=cispo"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder to replay")
    parser.add_argument("--save-folder", metavar="D", type=Path, required=True, help="the replay's own folder")


def run(args: argparse.Namespace) -> int:
    from olmo_rl.run.overrides import parse_flags
    from olmo_rl.run.replay import replay

    return supervise(lambda callbacks: replay(args.run, args.save_folder, parse_flags(args.overrides), callbacks))

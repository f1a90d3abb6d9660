"""Write a checkpoint as a Hugging Face model folder, or as a PEFT adapter if it has LoRA."""

import argparse
import sys
from pathlib import Path

from olmo_rl.run.logs import printable

EXAMPLE = "olmo-rl export runs/quickstart my-model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder (its last checkpoint), or a step{N} folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="merge LoRA adapters into a whole model")
    parser.add_argument("--base", metavar="MODEL", help="the model that the run started from, if it has moved")


def run(args: argparse.Namespace) -> None:
    from olmo_rl.run.export import export_run

    checkpoint = export_run(args.run, args.out, merge=args.merge, base=args.base)
    print(printable(f"Exported {checkpoint} to {args.out}."), file=sys.stderr)

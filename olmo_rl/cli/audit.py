"""Prove that each sample was trained on as often as planned. Exit status 1 if not."""

import argparse

EXAMPLE = "olmo-rl audit runs/tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")


def run(args: argparse.Namespace) -> int:
    from olmo_rl.store.audit import audit
    from olmo_rl.store.folder import RunFolder

    verdict = audit(RunFolder.existing(args.run))
    print(*verdict.problems, verdict.summary(), sep="\n")
    return 1 if verdict.problems else 0

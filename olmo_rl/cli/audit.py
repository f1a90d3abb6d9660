"""Prove that each sample was trained on as often as planned. Exit status 1 if not."""

import argparse
import contextlib

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.run.logs import printable

EXAMPLE = "olmo-rl audit runs/tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")


def run(args: argparse.Namespace) -> int:
    from olmo_rl.store.audit import audit
    from olmo_rl.store.folder import RunFolder
    from olmo_rl.store.metrics import read_metrics

    folder = RunFolder.existing(args.run)
    rows = read_metrics(folder.metrics)
    if rows and not folder.rollout_steps() and not any(metric_names.REWARD in row for row in rows):
        raise UsageError(f"{args.run} did not sample rollouts, so there is nothing to audit.")
    verdict = audit(folder)
    with contextlib.suppress(BrokenPipeError):  # The status is the verdict, whatever became of the output.
        print(*map(printable, verdict.problems), verdict.summary(), sep="\n", flush=True)
    return 1 if verdict.problems else 0

"""Write one HTML page about a run, or several overlaid. It needs no network, and the runs may be in progress."""

import argparse
from pathlib import Path

from olmo_rl.run.logs import printable

EXAMPLE = "olmo-rl report runs/quickstart runs/quickstart-cispo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run folder")
    parser.add_argument("--out", metavar="F", type=Path, help="by default, report.html in the first run's folder")


def run(args: argparse.Namespace) -> None:
    from olmo_rl.report.html import write_report

    out = args.out or args.runs[0] / "report.html"
    write_report(args.runs, out)
    print(printable(str(out)))

"""Print a dataset's rows as training will see them, as JSON lines."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from olmo_rl.errors import UsageError

EXAMPLE = "olmo-rl data problems.csv | head -3"
SOURCE_HELP = "a JSONL, JSON, Parquet, CSV or TSV file, a folder, a hub dataset, or a short name such as aime2025"


def add_verifier_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verifier",
        action="append",
        default=[],
        metavar="NAME",
        help="for all rows: math, gsm8k, code, ifeval, ..., a defined name, or file.py:function; repeat it for several",
    )
    parser.add_argument(
        "--define",
        action="append",
        default=[],
        metavar="NAME=CODE",
        help="let rows name a verifier of your own: file.py:function, module:function or an entry point",
    )


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="of a hub dataset, a folder, or rows with a split column")
    parser.add_argument("--encoding", help="of a text file, if it is neither Unicode nor Windows-1252")
    parser.add_argument("--subset", help="a hub dataset's configuration")
    parser.add_argument(
        "--prompt-column", metavar="NAME", help="the column with the problem, or several: context+question"
    )
    parser.add_argument("--answer-column", metavar="NAME", help="the column with the answer, if it is not found")
    add_verifier_arguments(parser)


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("split", "subset", "encoding", "prompt_column", "answer_column")}
    return options | {"verifier": args.verifier or None}


def defined_verifiers(args: argparse.Namespace, configured: Sequence[str] = ()) -> dict[str, str]:
    """The user's verifiers by name. Only the command line can name code; a row cannot."""
    from olmo_rl.rewards.verifiers import import_path, resolve

    defined = {path.lower(): path for path in args.verifier if ":" in path}
    for definition in args.define:
        name, _, implementation = definition.partition("=")
        if not name or not implementation:
            raise UsageError(f"--define takes NAME=file.py:function, not '{definition}'.")
        defined[name.lower()] = implementation
    for implementation in defined.values():
        import_path(implementation)
    for name in args.verifier:
        resolve(name, [*defined, *configured], "--verifier")
    return defined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="DATA", help=SOURCE_HELP)
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from olmo_rl.data.rows import read_rows
    from olmo_rl.rewards.verifiers import resolve

    defined = defined_verifiers(args)
    for row in read_rows(args.source, **source_options(args)):
        names = [resolve(name, defined, row.where) for name in row.verifiers]
        verifier = names[0] if len(names) == 1 else names
        print(
            json.dumps({"id": row.id, "messages": row.messages, "ground_truth": row.ground_truth, "verifier": verifier})
        )

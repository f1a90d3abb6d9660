"""The `olmo-rl` command.

Each command is a module with a one-line docstring, an `EXAMPLE`, `add_arguments(parser)` and `run(args)`. It imports
anything heavy inside `run`, so that `--help` answers at once. A module that sets `TAKES_OVERRIDES` gets the flags that
its parser does not know as `args.overrides`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from olmo_rl import __version__
from olmo_rl.errors import RunError, UsageError, suggest
from olmo_rl.run.logs import printable, quiet_libraries

COMMANDS = (
    "train",
    "eval",
    "data",
    "score",
    "audit",
    "replay",
    "branch",
    "report",
    "export",
    "rehearse",
    "doctor",
    "launch",
    "serve",
    "convert",
    "recipes",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="olmo-rl",
        description="Reinforcement learning for language models, as a plugin to OLMo-core.",
        epilog="example: olmo-rl train tiny",
    )
    parser.add_argument("--version", action="version", version=f"olmo-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"olmo_rl.cli.{name}")
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(command=module)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    # torch reads this on import. Huge pages make the first touch of a large tensor many times cheaper.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
            raise UsageError(f"There is no command '{argv[0]}'. {suggest(argv[0], COMMANDS)}")
        parser = build_parser()
        args, unknown = parser.parse_known_args(argv)
        if unknown and not getattr(args.command, "TAKES_OVERRIDES", False):
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        args.overrides = unknown
        with quiet_libraries():
            return args.command.run(args) or 0
    except (UsageError, RunError) as error:
        print(f"olmo-rl: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted; Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130

"""Turn open-instruct's GRPO flags into a config, printed as YAML."""

import argparse
import sys
from typing import TYPE_CHECKING

from olmo_rl.errors import UsageError
from olmo_rl.run.logs import printable

if TYPE_CHECKING:
    from olmo_rl.recipes.open_instruct.translate import Translation

EXAMPLE = "olmo-rl convert -- --model_name_or_path Qwen/Qwen3-4B-Base --beta 0.0 --active_sampling > run.yaml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", metavar="FLAGS", nargs=argparse.REMAINDER, help="open-instruct's flags, after `--`")


def run(args: argparse.Namespace) -> None:
    from olmo_rl.recipes.open_instruct.translate import Translation

    translation = Translation(args.flags)
    import yaml

    from olmo_rl.run.config import FORMAT

    _validate(translation)
    print(printable("\n".join(translation.report())), file=sys.stderr)
    print(yaml.safe_dump({"format": FORMAT.version} | translation.data, sort_keys=False), end="")


def _validate(translation: "Translation") -> None:
    """Checks the config as `launch` does, for which files on Weka need not be here. An error names the flags too."""
    from olmo_rl.launch.bundle import validate
    from olmo_rl.run.codec import decode
    from olmo_rl.run.config import RunConfig

    try:
        validate(decode(translation.data, RunConfig))
    except UsageError as error:
        named = []
        for name, spelt in translation.flags.given.items():
            if any(key.rpartition(".")[2] in str(error) for key in translation.keys.get(name, [])):
                named.append(spelt)
        raise UsageError(f"{error} See {', '.join(named)}." if named else str(error)) from None

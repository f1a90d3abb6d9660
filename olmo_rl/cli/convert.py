"""Turn open-instruct's GRPO flags into a config, printed as YAML."""

import argparse
import sys

from olmo_rl.errors import UsageError

EXAMPLE = "olmo-rl convert -- --model_name_or_path Qwen/Qwen3-4B-Base --beta 0.0 --active_sampling > run.yaml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", metavar="FLAGS", nargs=argparse.REMAINDER, help="open-instruct's flags, after `--`")


def run(args: argparse.Namespace) -> None:
    from olmo_rl.recipes.open_instruct.translate import Translation

    translation = Translation(args.flags)
    import yaml

    from olmo_rl.run.codec import decode
    from olmo_rl.run.config import FORMAT, RunConfig

    try:
        decode(translation.data, RunConfig).validate()
    except UsageError as error:
        named = [
            spelt
            for name, spelt in translation.flags.given.items()
            if any(key.rpartition(".")[2] in str(error) for key in translation.keys.get(name, []))
        ]
        raise UsageError(f"{error} See {', '.join(named)}." if named else str(error)) from None
    print("\n".join(translation.report()), file=sys.stderr)
    print(yaml.safe_dump({"format": FORMAT} | translation.data, sort_keys=False), end="")

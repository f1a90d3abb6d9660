"""Submit a recipe to Beaker."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from olmo_rl.cli.recipe_arguments import add_recipe_arguments, resolve_config
from olmo_rl.errors import require_extra

if TYPE_CHECKING:
    from collections.abc import Iterator

    from olmo_rl.launch.job import Job

EXAMPLE = "olmo-rl launch qwen3-4b-dapo-math --launch.workspace=ai2/my-workspace --dry-run"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the experiment spec; needs no token or network")


def run(args: argparse.Namespace) -> None:
    require_extra("gantry", "beaker", "olmo-rl launch")
    config = resolve_config(args, validate=False)
    from olmo_rl.launch.job import Job
    from olmo_rl.launch.submit import submit

    job = Job(config, Path(args.recipe) if Path(args.recipe).suffix and Path(args.recipe).is_file() else None)
    for line in _describe(job, download=not args.dry_run):
        print(line, file=sys.stderr)
    if args.dry_run:
        print(f"It would save in {job.save_folder()}.", file=sys.stderr)
        print(json.dumps(job.spec().to_json(), indent=2))
        return
    url, folder = submit(job)
    print(f"Submitted. It saves in {folder}, and resumes if that holds a checkpoint.", file=sys.stderr)
    print(url)


def _describe(job: "Job", download: bool) -> "Iterator[str]":
    from olmo_rl.launch.memory import estimate, model_sizes

    layout, name = job.layout, job.config.model.name
    yield (
        f"{job.beaker.name}: {layout.nodes} node(s) of {layout.gpus} GPU(s), for {sum(layout.learners)} learner(s)"
        + (f" and {layout.engine_gpus} GPU(s) of engines." if layout.engine_gpus else ".")
    )
    if layout.idle_gpus:
        yield f"warning: {layout.idle_gpus} GPU(s) would be idle. Raise data_loader.engine.count or launch.learners."
    if carried := job.bundle.carried:
        yield f"Your files that go with it: {', '.join(Path(file).name for file in carried)}"
    if (model := model_sizes(name, download=download)) is None:
        yield f"warning: there is no memory estimate, since the config of {name} is not on this machine."
    elif layout.gpus:
        for need in estimate(job.config, layout, model):
            yield str(need)
            if not need.fits:
                yield f"warning: that may not fit. {need.advice} For larger GPUs, set launch.gpu_gib."

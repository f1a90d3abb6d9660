"""Submit a recipe to Beaker: its run, a check of the machines for it, or an evaluation of its exports."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from olmo_rl.cli.recipe_arguments import (
    add_recipe_arguments,
    built_in_recipe,
    changed_settings,
    recipe_file,
    resolve_config,
)
from olmo_rl.errors import UsageError, require_extra
from olmo_rl.recipes.catalog import load_recipe

if TYPE_CHECKING:
    from olmo_rl.launch.job import Job
    from olmo_rl.run.config import BaseRunConfig

EXAMPLE = """olmo-rl launch qwen3-4b-dapo-math --launch.workspace=ai2/my-workspace --dry-run
  olmo-rl launch qwen3-4b-dapo-math --doctor
  olmo-rl launch qwen3-4b-dapo-math --eval aime2025"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the experiment spec; needs no token or network")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--doctor", action="store_true", help="submit `olmo-rl doctor` on the run's nodes instead")
    task.add_argument(
        "--eval",
        dest="eval_data",
        nargs="*",
        action="extend",
        metavar="DATA",
        help="submit an evaluation of each model that the run exported, on these benchmarks or else on eval.sets",
    )


def run(args: argparse.Namespace) -> None:
    require_extra("gantry", "beaker", "olmo-rl launch")
    recipe = load_recipe(args.recipe)
    config = _resolve(args, recipe)
    from olmo_rl.launch.job import Job
    from olmo_rl.launch.submit import submit
    from olmo_rl.run.idle_settings import warn_of_idle_settings

    file = recipe_file(args)
    if args.eval_data is not None:
        job = Job(config, file, "eval")
    else:
        job = Job(config, file, "doctor" if args.doctor else "train")

    if args.dry_run:
        _say(*_config_lines(recipe, config))
    warn_of_idle_settings(config, built_in_recipe(args))
    _say(*_job_lines(job))
    if job.task != "eval" and job.layout.gpus:
        _say(*_rehearsal_lines(job, file))
    if args.dry_run:
        _say(*_dry_run_lines(job))
        print(json.dumps(job.spec().to_json(), indent=2))
        return
    submitted = submit(job)
    for variable, secret in submitted.secrets.items():
        _say(f"{variable} comes from the secret {secret}.")
    _say(f"Submitted. {_purpose(job, submitted.save_folder)}")
    print(submitted.url)


def _resolve(args: argparse.Namespace, recipe: "BaseRunConfig") -> "BaseRunConfig":
    from olmo_rl.launch.experiment import own_save_folder
    from olmo_rl.run.config import RunConfig
    from olmo_rl.run.overrides import override

    config = resolve_config(args, validate=False, recipe=recipe)
    key = "trainer.save_folder"
    is_named = key in dict(changed_settings(args))
    if not is_named and config.trainer.save_folder == recipe.trainer.save_folder:
        config = override(config, {key: own_save_folder(recipe, config)})
    if args.eval_data is not None and not isinstance(config, RunConfig):
        raise UsageError("--eval samples from a run's models, and takes an RL recipe. Use `olmo-rl eval` for others.")
    if args.eval_data and isinstance(config, RunConfig):
        sets = {}
        for data in args.eval_data:
            name = re.sub(r"\W+", "_", Path(data).name)
            if name in sets:
                raise UsageError(f"--eval has two benchmarks named {name}. Give them names with eval.sets.")
            sets[name] = config.eval.sets.get(data, data)
        config = config.replace(eval=config.eval.replace(sets=sets))
    return config


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def _config_lines(recipe: "BaseRunConfig", config: "BaseRunConfig") -> Iterator[str]:
    import yaml

    from olmo_rl.run.changes import describe_changes, find_changes
    from olmo_rl.run.config_file import config_data

    yield "The training config:"
    for line in yaml.safe_dump(config_data(config), sort_keys=False, default_flow_style=None, width=116).splitlines():
        yield f"  {line}"
    if changes := find_changes(recipe, config):
        yield f"What differs from the recipe:\n{describe_changes(changes)}"
    else:
        yield "Nothing differs from the recipe."


def _job_lines(job: "Job") -> Iterator[str]:
    from olmo_rl.launch.folders import outlasts_the_job

    layout, launch = job.layout, job.config.launch
    machines = f"1 node of {layout.gpus} GPU(s)" if job.task == "eval" else str(layout)
    yield f"{job.name}: {machines}."
    if layout.gpus:
        yield f"It runs on CUDA {job.stack.cuda}, in the image {job.image}."
    if layout.idle_gpus:
        yield f"warning: {layout.idle_gpus} GPU(s) would be idle. Raise data_loader.engine.count or launch.learners."
    for check in job.checks:
        if check.name == "CUDA stack" and check.status != "passed":
            yield f"warning: {check.detail}"
    if protected := launch.protected_time():
        yield f"Beaker may preempt it after {protected.total_seconds() / 3600:g} h."
    else:
        yield "It gets only idle GPUs, and may be preempted at once. launch.min_runtime draws on your allocation."
    if not outlasts_the_job(job.config):
        yield "warning: the save folder is not on Weka, so once the job is preempted, no other can resume it."
    if job.bundle.files:
        yield f"Your files that go with it: {', '.join(Path(file).name for file in job.bundle.files)}"


def _rehearsal_lines(job: "Job", file: Path | None) -> Iterator[str]:
    """A failure only warns: the allowances for what a rehearsal cannot measure may be too careful."""
    from olmo_rl.rehearsal.report import rehearse

    rehearsal = rehearse(job.config, file, quick=True)
    for check in rehearsal.checks:
        if check not in job.checks:
            yield f"{'' if check.status == 'passed' else 'warning: '}{check.name}, {check.status}: {check.detail}"
    yield "The rehearsal passes." if rehearsal.ok else "warning: the rehearsal fails, so the job probably will too."


def _dry_run_lines(job: "Job") -> Iterator[str]:
    from olmo_rl.launch.folders import UNKNOWN_USER
    from olmo_rl.launch.secrets import customary_variables

    if variables := customary_variables(job.config):
        names = ", ".join(f"{UNKNOWN_USER}_{variable}" for variable in variables)
        yield f"It would also get these secrets, where the workspace has them: {names}."
    yield f"Nothing was submitted. {_purpose(job, job.save_folder())}"


def _purpose(job: "Job", folder: str) -> str:
    purposes = {
        "train": f"The job saves in {folder}, and resumes if that holds a checkpoint.",
        "doctor": f"The job tries what a run in {folder} needs, and its log names the first link that fails.",
        "eval": f"The job evaluates each model in {folder}/hf, and saves in {folder}/hf-eval.",
    }
    return purposes[job.task]

"""What can be known of a launch with no network, token or workspace. `launch` refuses a job that fails any of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from olmo_rl.errors import UsageError
from olmo_rl.launch import folders
from olmo_rl.launch.bundle import Bundle, validate
from olmo_rl.launch.commands import judge_server
from olmo_rl.launch.layout import plan_layout
from olmo_rl.launch.packages import job_packages
from olmo_rl.launch.secrets import customary_variables
from olmo_rl.launch.stacks import choose_stack, known_cuda
from olmo_rl.rewards.judge.client import URL_VARIABLES
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.store.mirror import is_url

Status = Literal["passed", "failed", "not checkable"]
_Finding = tuple[Status, str]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str
    """What was found. For a failure, it names the fix."""


def offline_checks(config: BaseRunConfig, recipe: Path | None = None) -> list[Check]:
    """Every check, in order. `recipe` is the file that the config came from, if any.

    The config need not have been validated: files on a Weka mount may be absent here. If its settings fail, that is
    the only check.
    """
    settings = _run("settings", _settings, config)
    if settings.status == "failed":
        return [settings]
    return [
        settings,
        _run("layout", _layout, config),
        _run("CUDA stack", _stack, config),
        _run("save folder", _save_folder, config),
        _run("files", lambda config: _files(config, recipe), config),
        _run("packages", _packages, config),
        _run("judge", _judge, config),
        _run("secrets", _secrets, config),
        Check("workspace", "not checkable", "Beaker knows the budget and the image; `launch` asks as it submits."),
        Check("machines", "not checkable", "`launch --doctor` tries the drivers, kernels and network on the cluster."),
    ]


def _run(name: str, check: Callable[[BaseRunConfig], _Finding], config: BaseRunConfig) -> Check:
    try:
        return Check(name, *check(config))
    except UsageError as error:
        return Check(name, "failed", str(error))


def _settings(config: BaseRunConfig) -> _Finding:
    validate(config)
    return "passed", "Every value is in range."


def _layout(config: BaseRunConfig) -> _Finding:
    layout, hostnames = plan_layout(config), set(config.launch.hostnames)
    if 0 < len(hostnames) < layout.nodes and layout.gpus:
        raise UsageError(f"The job takes {layout.nodes} nodes, but launch.hostnames names {len(hostnames)}. Add more.")
    return "passed", f"{layout}."


def _stack(config: BaseRunConfig) -> _Finding:
    stack = choose_stack(config.launch)
    if config.launch.gpus == 0:
        return "passed", "The job uses no GPU."
    doubtful = [place for place, version in known_cuda(config.launch).items() if version != stack.cuda]
    if doubtful:
        return "not checkable", (
            f"CUDA {stack.cuda} is not known to suit {', '.join(doubtful)}. If it does not, the job stops at its start."
        )
    return "passed", f"CUDA {stack.cuda} suits {', '.join(known_cuda(config.launch))}."


def _save_folder(config: BaseRunConfig) -> _Finding:
    folder = folders.save_folder(config)
    if is_url(folder):
        if plan_layout(config).nodes > 1:
            raise UsageError("Several nodes meet in their save folder, so it cannot be a URL. Give a folder on Weka.")
        if config.trainer.work_dir is not None:
            raise UsageError(f"Remove trainer.work_dir: the job keeps its working copy of {folder} on its own disk.")
        return "not checkable", f"The job tries {folder} as it starts, with the credentials in launch.secrets."
    if folders.on_mount(folder, config):
        return "passed", f"{folder} is on Weka."
    if folders.resumes_after_preemption(config):
        problem = "a preempted job would start again from step 0"
    elif config.launch.retries:
        problem = "a retried job would start again from step 0"
    elif plan_layout(config).nodes > 1:
        problem = "the nodes would not share it"
    elif not Path(folder).is_relative_to(folders.RESULTS):
        problem = "it would be lost when the job ends"
    else:
        return "passed", f"{folder} is among the job's results."
    raise UsageError(
        f"The save folder {folder} is not on a Weka mount, so {problem}. Give --launch.weka.BUCKET=/weka/BUCKET and a "
        "--save-folder that is relative or lies below it. A job on one node with --launch.auto_resume=false and no "
        f"retries may save in {folders.RESULTS}, and any on one node at a URL."
    )


def _files(config: BaseRunConfig, recipe: Path | None) -> _Finding:
    path = config.trainer.load_path
    if path and "://" not in path and not folders.on_mount(path, config):
        raise UsageError(f"The job will not find trainer.load_path, {path}. Put it on a mount of launch.weka.")
    bundle = Bundle(config, plan_layout(config), recipe)
    return "passed", f"{len(bundle.files)} local files go with the job. Weka and the hub were not looked at."


def _packages(config: BaseRunConfig) -> _Finding:
    job_packages(config, plan_layout(config), choose_stack(config.launch))
    if config.launch.packages:
        return "not checkable", "The job resolves launch.packages when it builds its environment."
    return "passed", "The job needs only what olmo-rl pins."


def _judge(config: BaseRunConfig) -> _Finding:
    if judge_server(config) is not None:
        return "not checkable", "The job starts the judge's server; its memory is not rehearsed."
    judge = config.data_loader.rewards.judge if isinstance(config, RunConfig) else None
    if judge is None or not judge.model:
        return "passed", "The run has none."
    if judge.url or any(name in {**config.launch.env, **config.launch.secrets} for name in URL_VARIABLES):
        return "not checkable", "The judge's server is not the job's own."
    raise UsageError(
        f"The judge {judge.model} has no server. Give --launch.judge.gpus=N to start one beside the run, or name one "
        "with data_loader.rewards.judge.url."
    )


def _secrets(config: BaseRunConfig) -> _Finding:
    if config.launch.secrets or "WANDB_API_KEY" in customary_variables(config):
        return "not checkable", "Only the workspace knows its secrets; `launch` looks for them as it submits."
    return "passed", "The job requires none."

"""What a job installs: its requirements, and the pins that they are resolved under."""

import importlib.metadata
import tomllib
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import olmo_rl
from olmo_rl.data.reasoning_gym import is_task
from olmo_rl.errors import UsageError
from olmo_rl.launch.layout import Layout, engine_of
from olmo_rl.launch.stacks import Stack
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.store.path_fields import PathKind, map_paths

PACKAGE = Path(olmo_rl.__file__).parent
JOB_EXTRAS = ("vllm", "ray", "wandb", "beaker")


class Packages(NamedTuple):
    requirements: list[str]
    constraints: list[str]


def uses_wandb(config: BaseRunConfig) -> bool:
    return getattr(config.trainer.callbacks.get("wandb"), "enabled", False)


def job_packages(config: BaseRunConfig, layout: Layout, stack: Stack) -> Packages:
    """A job with GPUs gets its whole stack, so that all such jobs share one environment. Others get what they use."""
    users = _users_requirements(config)
    if not layout.gpus:
        engine = engine_of(config)
        used = {
            "vllm": (engine is not None and engine.kind == "vllm") or config.launch.judge is not None,
            "ray": engine is not None and (engine.uses_ray or layout.ray),
            "wandb": uses_wandb(config),
        }
        extras = [extra for extra, is_used in used.items() if is_used] + _extras_of_the_task(config)
        return Packages([*_own_requirements(extras), "beaker-py", *config.launch.packages], _tested_pins())

    requirements = _own_requirements([*JOB_EXTRAS, *_extras_of_the_task(config)])
    if not stack.on_pypi:
        requirements.append(f"vllm @ {stack.vllm_wheel()}")
    # A pin gives way to the user's wish for another version.
    constraints = []
    for name, version in stack.pins().items():
        if name not in users or users[name].specifier.contains(version, prereleases=True):
            constraints.append(f"{name}=={version}")
    return Packages(requirements + config.launch.packages, constraints)


def _extras_of_the_task(config: BaseRunConfig) -> list[str]:
    """Those that its data and tools need. The job would miss them only after its wait in line."""
    sources = []

    def note(kind: PathKind, text: str) -> str:
        if kind is PathKind.DATA:
            sources.append(text)
        return text

    map_paths(config, note)
    extras = []
    if any(map(is_task, sources)):
        extras.append("reasoning-gym")
    if isinstance(config, RunConfig) and config.data_loader.mcp_servers:
        extras.append("mcp")
    return extras


def _tested_pins() -> list[str]:
    # A wheel has the file inside the package, and a checkout beside it.
    file = PACKAGE / "constraints.txt"
    return (file if file.exists() else PACKAGE.parent / "constraints.txt").read_text().split()


def _declared_requirements() -> list[str]:
    """The job gets a checkout's code as it is now, while its installed metadata is as old as its installation."""
    if (PACKAGE / "constraints.txt").exists():
        return importlib.metadata.requires("olmo-rl") or []
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"]
    for extra, requirements in project["optional-dependencies"].items():
        for line in requirements:
            lines.append(f"{line} {'and' if ';' in line else ';'} extra == '{extra}'")
    return lines


def _own_requirements(extras: list[str]) -> list[str]:
    lines = []
    for requirement in map(Requirement, _declared_requirements()):
        marker = requirement.marker
        requirement.marker = None
        wanted = [{"extra": extra, "sys_platform": "linux"} for extra in ["", *extras]]
        if marker is None or any(map(marker.evaluate, wanted)):
            lines.append(str(requirement))
    return lines


def _users_requirements(config: BaseRunConfig) -> dict[str, Requirement]:
    """By name. Refuses those that no installer could meet, which the job would learn after its wait in line."""
    tested = {canonicalize_name(name): version for name, _, version in (pin.partition("==") for pin in _tested_pins())}
    requirements: dict[str, Requirement] = {}
    for line in config.launch.packages:
        if "://" in line:
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            raise UsageError(f"launch.packages takes pip requirements, such as 'sympy>=1.13', not {line!r}.") from None
        name = canonicalize_name(requirement.name)
        if name in tested and not requirement.specifier.contains(tested[name]):
            raise UsageError(f"launch.packages asks for {line}, but olmo-rl pins {name} to {tested[name]}. Remove it.")
        requirements[name] = requirement
    return requirements

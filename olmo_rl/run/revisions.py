"""The commits of a run's hub models and datasets: found when it starts, and used again when it resumes."""

from collections.abc import Mapping
from typing import Any, TypeVar

from olmo_rl.data.sources import source_commit
from olmo_rl.nn.hub import model_commit
from olmo_rl.store.hub import split_revision
from olmo_rl.store.path_fields import PathKind, map_paths

RunConfigT = TypeVar("RunConfigT", bound=Any)


def resolve_revisions(config: Any) -> dict[str, str]:
    """The commit of each hub model and dataset in a run's config, by its name there. Local ones are left out."""
    commits = {}

    def resolve(kind: PathKind, name: str) -> str:
        commit = None
        if kind is PathKind.MODEL:
            commit = model_commit(name)
        elif kind is PathKind.DATA:
            commit = source_commit(name)
        if commit:
            commits[name] = commit
        return name

    map_paths(_with_revision_in_name(config), resolve)
    return commits


def pin_revisions(config: RunConfigT, commits: Mapping[str, str]) -> RunConfigT:
    """A copy of the config that loads those commits. A name that `commits` lacks stays as it is."""

    def pin(kind: PathKind, name: str) -> str:
        if kind in (PathKind.MODEL, PathKind.DATA) and name in commits:
            return f"{split_revision(name)[0]}@{commits[name]}"
        return name

    pinned = map_paths(config, pin)
    # The model keeps its name, by which checkpoints know it.
    pinned.model = config.model.replace(revision=commits.get(config.model.source, config.model.revision))
    return pinned


def _with_revision_in_name(config: Any) -> Any:
    return config.replace(model=config.model.replace(name=config.model.source, revision=None))

"""A run's tools and environments: loading them, checking rows against them, and opening a session for an episode."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from olmo_rl.data.rows import Row
from olmo_rl.envs.session import Session
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.envs.tools.toolbox import Toolbox
from olmo_rl.envs.user_code import Caller, CallFailed, SharedLoop, load_users_object, named_arguments
from olmo_rl.errors import RunError, UsageError, suggest
from olmo_rl.rewards.settings import CodeSettings
from olmo_rl.types import Prompt

log = logging.getLogger(__name__)

MAX_FAILING_GROUPS = 8
"""The run stops when the environment fails in every episode of this many groups in a row."""


class Environments:
    """Making one imports the user's code, so what cannot load is found before any model is."""

    def __init__(self, settings: EnvSettings, code: CodeSettings | None = None) -> None:
        """`code` says how the `python` tool's programs are confined."""
        self._toolbox = Toolbox(settings, code or CodeSettings())
        self.settings = settings
        self._classes = {name: _load_env_class(path) for name, path in settings.env_paths.items()}
        self._shared_loop = SharedLoop()
        self._reported: set[str] = set()
        self._failing_groups = 0

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Refuses a row that names an unknown tool or environment, or lacks a column that its environment needs."""
        if not self.settings.has_turns:
            return
        checked = set()
        for row in rows:
            self._toolbox.for_row(row.columns, row.where)
            env_class = self._env_class(row.columns, row.where)
            if env_class is not None and (key := (env_class, *row.columns)) not in checked:
                checked.add(key)
                _check_columns(env_class, row)
        if self._classes and not checked:
            raise UsageError(
                "data_loader.env names several environments, but no row has an `env` column that picks one. "
                "Add the column, or give one class."
            )

    def session(self, prompt: Prompt, seed: int) -> Session | None:
        """None for a prompt whose episodes are single replies."""
        env_class = self._env_class(prompt.columns, f"Row {prompt.id}")
        tools = self._toolbox.for_row(prompt.columns, f"Row {prompt.id}")
        if env_class is None and not tools:
            return None
        return Session(env_class, tools, prompt, seed, self.settings, self._new_caller())

    def note_failures(self, prompt: Prompt, failures: list[CallFailed], episodes: int) -> None:
        """Tells a broken environment from an unlucky episode."""
        report = ""
        for failure in failures:
            report = (
                f"An environment or a tool's service failed on row {prompt.id} of {prompt.source}.\n{failure.details}"
            )
            if (kind := str(failure).partition(":")[0][:16]) not in self._reported:
                self._reported.add(kind)
                log.warning(f"{report}\nThe episode is left out. Further such failures are only counted.")
        self._failing_groups = self._failing_groups + 1 if len(failures) == episodes else 0
        if self._failing_groups >= MAX_FAILING_GROUPS:
            raise RunError(
                f"An environment or a tool's service keeps failing, on {MAX_FAILING_GROUPS} prompts in a row. {report}"
            )

    async def start(self) -> None:
        await self._toolbox.start()

    async def close(self) -> None:
        await self._toolbox.close()
        self._shared_loop.close()

    def _new_caller(self) -> Caller:
        return Caller(self._shared_loop)

    def _env_class(self, columns: Mapping[str, Any], where: str) -> Callable[..., Any] | None:
        if "" in self._classes:
            return self._classes[""]
        name = columns.get("env")
        if not self._classes or name in (None, ""):
            return None
        if not isinstance(name, str) or name not in self._classes:
            raise UsageError(f"{where}: data_loader.env has no '{name}'. {suggest(str(name), self._classes)}")
        return self._classes[name]


def _load_env_class(path: str) -> type:
    env_class = load_users_object(path, "environment")
    if not isinstance(env_class, type):
        raise UsageError(f"data_loader.env must name a class, and {path} is none. Write a subclass of olmo_rl.Env.")
    if hasattr(env_class, "save") != hasattr(env_class, "restore"):
        raise UsageError(f"The environment {path} has only one of save and restore. Define both, or neither.")
    return env_class


def _check_columns(env_class: Callable[..., Any], row: Row) -> None:
    methods: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {"__init__": (env_class, ())}
    if inspect.isfunction(reset := getattr(env_class, "reset", None)):
        methods["reset"] = (reset, ("self",))
    for name, (function, own) in methods.items():
        try:
            inspect.signature(function).bind(*own, **named_arguments(function, row.columns, ground_truth=0, seed=0))
        except TypeError as error:
            raise UsageError(
                f"{row.where}: {env_class.__name__}.{name} cannot be called with this row's columns "
                f"({', '.join(row.columns)}): {error}. Add the column, or give the parameter a default."
            ) from None

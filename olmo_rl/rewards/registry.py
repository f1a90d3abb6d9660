"""The verifiers of one run: what each name stands for, built and started when it is first needed."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from olmo_rl.errors import RunError, UsageError
from olmo_rl.rewards.built_in import BUILT_IN, CODE, JUDGES, TEXT
from olmo_rl.rewards.functions import Shipped
from olmo_rl.rewards.hosted import BuiltInFunction, UsersVerifier, ship
from olmo_rl.rewards.judge.client import JudgeClient
from olmo_rl.rewards.judge.prompts import BUILT_IN_PROMPTS
from olmo_rl.rewards.judge.verifier import Judge
from olmo_rl.rewards.pool import VerifierPool
from olmo_rl.rewards.programs.verifier import CodeVerifier, sandbox_pool
from olmo_rl.rewards.protocol import GroupVerifier
from olmo_rl.rewards.settings import Implementation, RewardSettings, VerifierSettings
from olmo_rl.rewards.verifiers import import_path, resolve, was_object


class CheckedRow(Protocol):
    """What `check_row` reads of a dataset's row."""

    @property
    def where(self) -> str: ...
    @property
    def verifiers(self) -> Sequence[str]: ...
    @property
    def ground_truth(self) -> Any: ...
    @property
    def columns(self) -> Mapping[str, Any]: ...


def split_ground_truth(ground_truth: Any, verifiers: int) -> list[Any]:
    """Several verifiers and a list of as many ground truths get one each. Otherwise each gets the whole."""
    if isinstance(ground_truth, list) and len(ground_truth) == verifiers > 1:
        return ground_truth
    return [ground_truth] * verifiers


def read_definitions(given: Mapping[str, Implementation | VerifierSettings]) -> dict[str, VerifierSettings]:
    """Checked, under names in lower case. It imports none of the user's code."""
    definitions = {}
    for given_name, value in given.items():
        name = str(given_name).lower()
        definition = definitions[name] = value if isinstance(value, VerifierSettings) else VerifierSettings(value)
        definition.check(name)
        if isinstance(implementation := implementation_of(name, definition), str) and not was_object(implementation):
            file = import_path(implementation).rpartition(":")[0]
            if file.endswith(".py") and not os.path.isfile(os.path.expanduser(file)):
                raise UsageError(f"The verifier '{name}' needs {file}, but there is no such file.")
    return definitions


def implementation_of(name: str, definition: VerifierSettings) -> Implementation | None:
    """None for a reward model or a judge's prompt."""
    if definition.model or definition.judge_prompt:
        return None
    return definition.function or name


class Registry:
    def __init__(self, settings: RewardSettings, definitions: Mapping[str, Implementation | VerifierSettings]) -> None:
        self.settings = settings
        self.definitions = read_definitions(definitions)
        self._every = {name: VerifierSettings() for name in BUILT_IN} | self.definitions
        shipped: dict[str, Shipped] = {}
        for name, definition in self._every.items():
            implementation = implementation_of(name, definition)
            if implementation not in (None, *CODE, *JUDGES) and not was_object(implementation):
                shipped[name] = ship(name, implementation)
        self.pool = VerifierPool(shipped, settings)
        # Programs have workers of their own, so that slow tests do not hold up other groups.
        self._sandbox_pool = sandbox_pool(settings)
        self._judge_client = JudgeClient(settings.judge)
        self._built: dict[str, GroupVerifier] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    @property
    def has_users_code(self) -> bool:
        return any(shipped not in TEXT for shipped in self.pool.shipped.values())

    def resolve(self, name: str, where: str = "") -> str:
        return resolve(name, self.definitions, where)

    def weight(self, name: str) -> float:
        return self._every[name].weight

    def get(self, name: str) -> GroupVerifier:
        """Building one starts nothing."""
        if name not in self._built:
            self._built[name] = self._build(name)
        return self._built[name]

    async def started(self, name: str) -> GroupVerifier:
        if self._closed:
            raise RunError("The verifiers are closed.")
        verifier = self.get(name)
        if name not in self._starts:
            self._starts[name] = asyncio.create_task(verifier.start())
        await asyncio.shield(self._starts[name])  # Other groups wait for the same start.
        return verifier

    async def check_row(self, row: CheckedRow) -> None:
        """Refuses a row that one of its verifiers could never grade."""
        truths = split_ground_truth(row.ground_truth, len(row.verifiers))
        for given_name, truth in zip(row.verifiers, truths, strict=True):
            name = self.resolve(given_name, row.where)
            verifier = self.get(name)
            if verifier.is_users:  # Only a worker knows which columns it asks for.
                await self.started(name)
            try:
                verifier.check_row(truth, row.columns)
            except ValueError as error:
                raise UsageError(f"{row.where}: the verifier '{name}' cannot grade it: {error}") from None

    async def close(self) -> None:
        self._closed = True
        for start in self._starts.values():
            start.cancel()
        self.pool.close()
        self._sandbox_pool.close()
        # This also lets jobs under way release their workers.
        await asyncio.gather(asyncio.sleep(0), *self._starts.values(), return_exceptions=True)
        for verifier in self._built.values():
            await verifier.close()
        await self._judge_client.close()

    def _build(self, name: str) -> GroupVerifier:
        definition = self._every[name]
        if definition.model:
            from olmo_rl.rewards.model import RewardModel  # It imports torch.

            return RewardModel(definition.model, definition.device)
        if definition.judge_prompt:
            return Judge(name, self._judge_client, definition.judge_prompt, definition.score_range)
        implementation = implementation_of(name, definition)
        if was_object(implementation):
            raise UsageError(
                f"The verifier '{name}' was an object of a script ({implementation}), which a config file cannot hold. "
                f"To go on with the run, run that script again. Elsewhere, name its code: --define {name}=file.py:name "
                f"for eval, or --data_loader.rewards.verifiers.{name}=file.py:name."
            )
        if not isinstance(implementation, str) or implementation not in BUILT_IN:
            return UsersVerifier(name, self.pool)
        if implementation in TEXT:
            return BuiltInFunction(name, self.pool)
        if implementation in CODE:
            return CodeVerifier(implementation, self.settings.code, self._sandbox_pool)
        return Judge(name, self._judge_client, BUILT_IN_PROMPTS[implementation], (1, 10))

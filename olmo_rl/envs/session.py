"""One episode's side of the environment, with a time limit on every call."""

import functools
import json
import logging
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl.envs.protocol import EnvStep
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.envs.user_code import Caller, CallFailed, named_arguments
from olmo_rl.types import Message, Prompt

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10.0
"""A run that is told to stop waits for its environments to close."""


@dataclass(frozen=True)
class Response:
    """All that came of one reply of the policy."""

    reply: Message
    answers: list[Message]
    """What the policy reads next. With none, the episode is over."""
    reward: float | None
    state: str | None
    """The environment's state afterwards, as JSON, if it can save one."""


class Session:
    """Drives one instance of a user's `Env`. Each method but `close` raises `CallFailed` if the user's code fails."""

    def __init__(
        self, env_class: Callable[..., Any], prompt: Prompt, seed: int, settings: EnvSettings, caller: Caller
    ) -> None:
        self._env_class = env_class
        self._columns = prompt.columns
        self._extras = {"ground_truth": prompt.ground_truth, "seed": seed}
        self._settings = settings
        self._caller = caller
        self._env: Any = None

    async def open(self) -> list[Message]:
        """Makes and resets the environment. Returns the messages that follow the row's prompt."""
        self._env = await self._call(self._env_class, **self._arguments(self._env_class))
        if not hasattr(self._env, "reset"):
            return []
        return _as_messages(await self._call(self._env.reset, **self._arguments(self._env.reset)), "reset")

    async def catch_up(self, transcript: Sequence[Message], state: str | None) -> None:
        """After a resume, brings the newly opened environment to where the episode was."""
        if state is not None and hasattr(self._env, "restore"):
            await self._call(self._env.restore, json.loads(state))
            return
        for message in transcript:
            if message["role"] == "assistant":
                await self._step(message)

    async def respond(self, text: str) -> Response:
        reply = {"role": "assistant", "content": text}
        step = await self._step(reply)
        if step.done:
            return Response(reply, [], step.reward, None)
        return Response(reply, list(_as_messages(step.messages, "step")), step.reward, await self._save())

    async def close(self) -> None:
        try:
            if hasattr(self._env, "close"):
                await self._caller.call(self._env.close, min(self._settings.call_seconds, _CLOSE_SECONDS))
        except CallFailed as failure:
            log.warning(f"An environment did not close cleanly. {failure}")
        finally:
            self._env = None
            self._caller.close()

    async def _step(self, reply: Message) -> EnvStep:
        if not hasattr(self._env, "step"):
            return EnvStep()
        step = await self._call(self._env.step, dict(reply))
        if not isinstance(step, EnvStep):
            raise CallFailed(f"step returned {step!r:.100}. It must return an olmo_rl.EnvStep.")
        if not isinstance(step.reward, numbers.Real) or not math.isfinite(step.reward):
            raise CallFailed(f"step gave the reward {step.reward!r:.100}. It must be a finite number.")
        return step

    async def _save(self) -> str | None:
        if not hasattr(self._env, "save"):
            return None
        state = await self._call(self._env.save)
        try:
            return json.dumps(state)
        except (TypeError, ValueError) as error:
            raise CallFailed(f"save must return a JSON value: {error}.") from None

    def _arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        # A copy, so that an environment which changes a list from its row does not change it for the whole group.
        return json.loads(json.dumps(named_arguments(function, self._columns, **self._extras)))

    async def _call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return await self._caller.call(functools.partial(function, *arguments, **named), self._settings.call_seconds)


def _as_messages(value: Any, method: str) -> list[Message]:
    if not value:
        return []
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages: list[Message] = []
    for message in value if isinstance(value, list | tuple) else [value]:
        has_parts = isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))
        if not has_parts:
            raise CallFailed(f"{method} gave {message!r:.100}. Give a string, or messages with a role and a content.")
        if method == "step" and message["role"] == "assistant":
            raise CallFailed("step gave a message of the assistant, whose messages only the policy writes.")
        messages.append({"role": message["role"], "content": message["content"]})
    return messages

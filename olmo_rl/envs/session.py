"""One episode's side of its tools and its environment, with a time limit on every call."""

import copy
import functools
import json
import logging
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl.chat.tool_formats import Schema, ToolCall
from olmo_rl.envs.protocol import EnvStep
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.envs.tools.functions import EnvTool
from olmo_rl.envs.tools.protocol import Tool
from olmo_rl.envs.user_code import Caller, CallFailed, ServiceDown, named_arguments
from olmo_rl.errors import UsageError
from olmo_rl.types import Message, Prompt

log = logging.getLogger(__name__)

NO_MORE_CALLS = "No more tool calls are allowed. Answer now."
_CLOSE_SECONDS = 10.0
"""A run that is told to stop waits for its environments to close."""


@dataclass(frozen=True)
class Opening:
    """What a session adds to its row's prompt."""

    messages: list[Message]
    tools: list[Schema]


@dataclass(frozen=True)
class Response:
    """All that came of one reply of the policy."""

    reply: Message
    answers: list[Message]
    """What the policy reads next. With none, the episode is over."""
    reward: float | None = None
    state: str | None = None
    """The environment's state afterwards, as JSON, if it can save one."""
    is_done: bool = False
    """The environment has ended the episode, so the answers are only recorded."""


class Session:
    """Runs one episode's tool calls, and drives its instance of the user's `Env`, if there is one.

    A tool's failure is an answer to the model. `CallFailed` is raised when the environment fails or a service is down.
    The session keeps no count of its own: limits are read from the transcript, so they hold across a resume.
    """

    def __init__(
        self,
        env_class: Callable[..., Any] | None,
        tools: Sequence[Tool],
        prompt: Prompt,
        seed: int,
        settings: EnvSettings,
        caller: Caller,
    ) -> None:
        self._env_class = env_class
        self._tools = {tool.name: tool for tool in tools}
        self._prompt = prompt
        self._seed = seed
        self._settings = settings
        self._caller = caller
        self._env: Any = None

    async def open(self) -> Opening:
        """Makes and resets the environment."""
        messages = []
        if self._env_class is not None:
            self._env = await self._call(self._env_class, **self._arguments(self._env_class))
        if hasattr(self._env, "reset"):
            messages = _as_messages(await self._call(self._env.reset, **self._arguments(self._env.reset)), "reset")
        for function in getattr(self._env, "tools", ()):
            tool = EnvTool(function, self._caller)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"The environment has a tool '{tool.name}', which names another too. Rename one.")
        return Opening(messages, [tool.schema(self._prompt) for tool in self._tools.values()])

    async def catch_up(self, transcript: Sequence[Message], state: str | None) -> None:
        """After a resume, brings the newly opened environment to where the episode was."""
        if state is not None and hasattr(self._env, "restore"):
            await self._call(self._env.restore, json.loads(state))
            return
        for index, message in enumerate(transcript):
            if message["role"] != "assistant":
                continue
            for call, result in zip(message.get("tool_calls", ()), transcript[index + 1 :], strict=False):
                if isinstance(self._tools.get(call["name"]), EnvTool) and "seconds" in result:
                    await self._run(ToolCall(call["name"], call["arguments"]), self._settings.call_seconds)
            await self._step(message)

    async def respond(self, text: str, calls: Sequence[ToolCall], transcript: Sequence[Message]) -> Response:
        reply: dict[str, Any] = {"role": "assistant", "content": text}
        answers: list[Message] = []
        if calls and self._may_call(transcript):
            reply["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in calls]
            for call in calls:
                answers.append(await self._answer(call, [*transcript, *answers]))
        if self._env is None:
            return Response(reply, answers)
        step = await self._step(reply)
        if step.done:
            return Response(reply, answers, step.reward, is_done=True)
        return Response(reply, answers + _as_messages(step.messages, "step"), step.reward, await self._save())

    async def close(self) -> None:
        try:
            if hasattr(self._env, "close"):
                await self._caller.call(self._env.close, min(self._settings.call_seconds, _CLOSE_SECONDS))
        except CallFailed as failure:
            log.warning(f"An environment did not close cleanly. {failure}")
        finally:
            self._env = None
            self._caller.close()

    def _may_call(self, transcript: Sequence[Message]) -> bool:
        """Not in the last turn, where nothing could read the result, nor after the model was told to answer."""
        turns = sum(message["role"] == "assistant" for message in transcript) + 1
        was_refused = any(message.get("refused") for message in transcript)
        return turns < self._settings.max_turns and not was_refused

    async def _answer(self, call: ToolCall, transcript: Sequence[Message]) -> Message:
        settings = self._settings
        results = [message for message in transcript if message["role"] == "tool"]
        seconds_left = (settings.max_tool_seconds or math.inf) - sum(each.get("seconds", 0) for each in results)
        if len(results) >= (settings.max_tool_calls or math.inf) or seconds_left <= 0:
            return _error(call, NO_MORE_CALLS) | {"refused": True}
        if call.mistake:
            return _error(call, call.mistake)
        if call.name not in self._tools:
            return _error(call, f"There is no tool {call.name!r:.80}. The tools are: {', '.join(self._tools)}.")
        started = time.perf_counter()
        result = await self._run(call, min(settings.call_seconds, seconds_left))
        return result | {"seconds": round(time.perf_counter() - started, 6)}

    async def _run(self, call: ToolCall, seconds: float) -> dict[str, Any]:
        try:
            output = await self._tools[call.name].call(call.arguments, self._prompt, seconds)
        except ServiceDown:
            raise
        except CallFailed as failure:
            return _error(call, str(failure))
        return {"role": "tool", "name": call.name, "content": output}

    async def _step(self, reply: Message) -> EnvStep:
        if not hasattr(self._env, "step"):
            return EnvStep()
        step = await self._call(self._env.step, copy.deepcopy(reply))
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
        prompt = self._prompt
        # A copy, so that an environment which changes a list from its row does not change it for the whole group.
        return copy.deepcopy(
            named_arguments(function, prompt.columns, ground_truth=prompt.ground_truth, seed=self._seed)
        )

    async def _call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return await self._caller.call(functools.partial(function, *arguments, **named), self._settings.call_seconds)


def _error(call: ToolCall, message: str) -> dict[str, Any]:
    return {"role": "tool", "name": call.name[:80], "content": f"Error: {message}", "error": True}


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

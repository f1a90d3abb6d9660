"""The ways in which a model writes a tool call: how to ask for each, and how to read it."""

import ast
import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Schema = Mapping[str, Any]
"""A tool's `name`, `description` and JSON-schema `parameters`."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """What is wrong with how it was written. The model is told this, and no tool runs."""


class ToolFormat(ABC):
    result_roles: tuple[str, ...] = ("tool",)
    """The roles to try for a result's message, in order. The first that the template shows is used."""
    is_inline = False
    """A result continues the assistant's own message."""

    @abstractmethod
    def parse(self, reply: str, tools: Sequence[Schema]) -> list[ToolCall]:
        """Every call that the reply attempts. It never raises."""

    @abstractmethod
    def instructions(self, tools: Sequence[Schema]) -> str:
        """For the system message, where the template does not describe tools in this format itself."""

    def is_native_to(self, template: str) -> bool:
        return False

    def stop_strings(self, tools: Sequence[Schema]) -> tuple[str, ...]:
        return ()


class JsonCalls(ToolFormat):
    """Qwen's and Hermes's: `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`."""

    _SHAPE = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'

    def is_native_to(self, template: str) -> bool:
        # Some later models keep the tag, and write XML inside it.
        return "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template

    def instructions(self, tools: Sequence[Schema]) -> str:
        return f"You can call these tools:\n{_json_lines(tools)}\nTo call one, write {self._SHAPE}"

    def parse(self, reply: str, tools: Sequence[Schema]) -> list[ToolCall]:
        return [self._read(body) for body in _elements("tool_call", _after_reasoning(reply))]

    def _read(self, body: str | None) -> ToolCall:
        if body is None:
            return ToolCall("", mistake="<tool_call> is not closed.")
        try:
            call = json.loads(body, strict=False)  # Models write real line breaks inside a program's string.
            arguments = call.get("arguments", {})
            if isinstance(arguments, str):  # As OpenAI's API has them.
                arguments = json.loads(arguments, strict=False)
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                return ToolCall(call["name"], arguments)
        except (ValueError, RecursionError) as error:
            return ToolCall("", mistake=f"The call is not valid JSON: {error}.")
        except AttributeError:
            pass
        return ToolCall("", mistake=f"Write a call as {self._SHAPE}.")


class PythonCalls(ToolFormat):
    """Olmo 3's: `<function_calls>add(a=1)</function_calls>`, with a line for each call."""

    result_roles = ("environment", "tool")
    _SHAPE = "<function_calls>name(argument=value)</function_calls>"

    def is_native_to(self, template: str) -> bool:
        return "<function_calls>" in template

    def instructions(self, tools: Sequence[Schema]) -> str:
        return f"You can call these tools:\n{_json_lines(tools)}\nTo call them, write {self._SHAPE}, one on each line."

    def parse(self, reply: str, tools: Sequence[Schema]) -> list[ToolCall]:
        calls = []
        for body in _elements("function_calls", _after_reasoning(reply)):
            if body is None:
                calls.append(ToolCall("", mistake="<function_calls> is not closed."))
                continue
            try:
                statements = ast.parse(body.strip()).body
                calls += [self._read(statement) for statement in statements or [ast.Pass()]]
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                calls.append(ToolCall("", mistake=f"Write a call as {self._SHAPE}, with literal values."))
        return calls

    def _read(self, statement: ast.stmt) -> ToolCall:
        """Nothing is evaluated but literals."""
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("It is no call with named arguments.")
        arguments = {}
        for keyword in call.keywords:
            arguments[str(keyword.arg)] = ast.literal_eval(_JsonWords().visit(keyword.value))
        return ToolCall(ast.unparse(call.func), json.loads(json.dumps(arguments)))


class _JsonWords(ast.NodeTransformer):
    """Olmo 3's template writes values as JSON, so the model says `true` for `True`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node


class Tags(ToolFormat):
    """`<calc>2 * 3</calc>`. Several arguments are a JSON object, and a call with none may be `<name/>`.

    It is the shortest to write, so it suits small and base models. A reply ends with its first call.
    """

    def instructions(self, tools: Sequence[Schema]) -> str:
        lines = ["You can call these tools:"]
        for tool in tools:
            name, parameters = tool["name"], _parameters(tool)
            if main := _main_parameter(tool):
                usage = f"<{name}>{main}</{name}>"
            elif parameters:
                usage = f"<{name}>{json.dumps(dict.fromkeys(parameters, '...'))}</{name}>"
            else:
                usage = f"<{name}/>"
            lines.append(f"{usage} {tool['description']}".rstrip())
        return "\n".join(lines)

    def stop_strings(self, tools: Sequence[Schema]) -> tuple[str, ...]:
        closings = [f"</{tool['name']}>" for tool in tools]
        return (*closings, *(f"<{tool['name']}/>" for tool in tools if not _parameters(tool)))

    def parse(self, reply: str, tools: Sequence[Schema]) -> list[ToolCall]:
        unclosed = []
        for tool in tools:
            name, parameters = tool["name"], _parameters(tool)
            if not parameters and f"<{name}/>" in reply:
                return [ToolCall(name)]
            before, closing, _ = reply.partition(f"</{name}>")
            # The last opening tag counts: the model may have named the tool while it reasoned.
            _, opening, body = before.rpartition(f"<{name}>")
            if closing and opening:
                return [self._read(tool, body)]
            if closing:
                return [ToolCall(name, mistake=f"</{name}> has no <{name}> before it.")]
            if opening:
                unclosed.append(ToolCall(name, mistake=f"<{name}> is not closed."))
        return unclosed[:1]

    def _read(self, tool: Schema, body: str) -> ToolCall:
        name, parameters, main = tool["name"], _parameters(tool), _main_parameter(tool)
        if not parameters:
            return ToolCall(name)
        if len(parameters) > 1:
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(body, strict=False)
                if isinstance(arguments, dict) and (main is None or main in arguments):
                    return ToolCall(name, arguments)
        if main is not None:
            return ToolCall(name, {main: body.strip()})
        return ToolCall(name, mistake=f"Put a JSON object inside <{name}>, with: {', '.join(parameters)}.")


class InlineTags(Tags):
    """open-instruct's `legacy`: a call in tags is answered by `<output>`, and the same message goes on."""

    is_inline = True


FORMATS: dict[str, ToolFormat] = {"json": JsonCalls(), "olmo3": PythonCalls(), "tags": Tags(), "inline": InlineTags()}


def choose_format(name: str, template: str) -> ToolFormat:
    if name != "auto":
        return FORMATS[name]
    return FORMATS["olmo3"] if FORMATS["olmo3"].is_native_to(template) else FORMATS["json"]


def _after_reasoning(reply: str) -> str:
    """A call that the model only thinks about is not made."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def _elements(tag: str, text: str) -> list[str | None]:
    """The content of each element, and None for one that is not closed."""
    matches = re.finditer(f"<{tag}>(.*?)(</{tag}>|$)", text, re.DOTALL)
    return [match[1] if match[2] else None for match in matches]


def _parameters(tool: Schema) -> list[str]:
    return list(tool["parameters"].get("properties", ()))


def _main_parameter(tool: Schema) -> str | None:
    """The only one that a call must give."""
    needed = tool["parameters"].get("required") or _parameters(tool)
    return needed[0] if len(needed) == 1 else None


def _json_lines(tools: Sequence[Schema]) -> str:
    return "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)

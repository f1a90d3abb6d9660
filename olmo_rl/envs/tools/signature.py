"""A typed Python function as the model sees it: a JSON schema, and a check of the arguments that it sends."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from transformers.utils.chat_template_utils import parse_google_format_docstring

from olmo_rl.chat.tool_formats import Schema
from olmo_rl.envs.user_code import CallFailed, named_arguments
from olmo_rl.errors import UsageError
from olmo_rl.types import Prompt


class ToolSignature:
    """The description comes from the docstring, and each parameter's from its `Args:` section, if it has one."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._parameters = []
        try:
            for parameter in inspect.signature(function).parameters.values():
                if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                    raise TypeError(f"'{parameter.name}' cannot be passed by name")
                if parameter.kind is not parameter.VAR_KEYWORD:
                    self._parameters.append(parameter.name)
            _schema(name, self._unbound, tuple(self._parameters))
        except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UsageError(f"The tool '{name}' has a signature that JSON cannot express: {cause}.") from None

    def schema(self, prompt: Prompt) -> Schema:
        return _schema(self._name, self._unbound, self._open_parameters(prompt))

    def bind(self, arguments: Mapping[str, Any], prompt: Prompt) -> dict[str, Any]:
        """The model's arguments as their types, and the row's columns. Raises `CallFailed` if they do not fit."""
        names = self._open_parameters(prompt)
        try:
            checked = _model(self._unbound, names).model_validate(arguments)
        except pydantic.ValidationError as error:
            mistakes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise CallFailed(f"Wrong arguments for {self._name}. {'; '.join(mistakes)}.") from None
        values = {name: getattr(checked, f"field{index}") for index, name in enumerate(names)}
        return self._from_row(prompt) | values

    @property
    def _unbound(self) -> Callable[..., Any]:
        """Every instance of an `Env` has its own bound methods, which can share one schema."""
        return getattr(self._function, "__func__", self._function)

    def _from_row(self, prompt: Prompt) -> dict[str, Any]:
        return named_arguments(self._function, prompt.columns, ground_truth=prompt.ground_truth)

    def _open_parameters(self, prompt: Prompt) -> tuple[str, ...]:
        filled = self._from_row(prompt)
        return tuple(name for name in self._parameters if name not in filled)


@functools.lru_cache(1024)
def _model(function: Callable[..., Any], names: tuple[str, ...]) -> type[pydantic.BaseModel]:
    parameters = inspect.signature(function).parameters
    hints = typing.get_type_hints(function, include_extras=True)
    descriptions = parse_google_format_docstring(inspect.getdoc(function) or "")[1] or {}
    fields: dict[str, Any] = {}
    for index, name in enumerate(names):
        default = ... if parameters[name].default is inspect.Parameter.empty else parameters[name].default
        # Under an alias, since pydantic keeps names such as `schema` and `json` for itself.
        details: dict[str, Any] = {"description": descriptions[name]} if name in descriptions else {}
        fields[f"field{index}"] = (hints.get(name, Any), pydantic.Field(default, alias=name, **details))
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Arguments", __config__=config, **fields)


@functools.lru_cache(1024)
def _schema(name: str, function: Callable[..., Any], names: tuple[str, ...]) -> Schema:
    generated = _model(function, names).model_json_schema()
    parameters = {key: generated[key] for key in ("type", "properties", "required", "$defs") if key in generated}
    for parameter in parameters["properties"].values():
        parameter.pop("title", None)
    description = parse_google_format_docstring(inspect.getdoc(function) or "")[0] or ""
    return {"name": name, "description": description, "parameters": parameters}

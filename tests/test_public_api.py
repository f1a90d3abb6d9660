"""What users' programs may rely on. A line of public_api.txt is never removed or changed, only added."""

import dataclasses
import inspect
from pathlib import Path

import olmo_rl
from olmo_rl.cli.main import COMMANDS, build_parser
from olmo_rl.field_types import config_fields
from olmo_rl.recipes.catalog import RECIPES
from olmo_rl.run.codec import key_paths

PINNED = Path(__file__).with_name("public_api.txt")
CONFIG_METHODS = ("build", "check")


def parameters(name, function):
    """A line for each parameter, with its position, so that adding an optional one changes no line."""
    yield name
    for index, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        place = "*" if parameter.kind == parameter.KEYWORD_ONLY else index
        yield f"{name}({place}: {parameter.name}{'' if parameter.default is parameter.empty else '='})"


def surface():
    for name in olmo_rl.__all__:
        value = getattr(olmo_rl, name)
        if inspect.isfunction(value):
            yield from parameters(name, value)
        elif dataclasses.is_dataclass(value):
            yield name
            yield from (f"{name}.{field}" for field in config_fields(value))
            for method in CONFIG_METHODS:
                if hasattr(value, method):
                    yield from parameters(f"{name}.{method}", getattr(value, method))
        elif issubclass(value, Exception):
            yield name
        else:
            yield from parameters(name, value)
            for method, function in vars(value).items():
                if inspect.isfunction(function) and not method.startswith("_"):
                    yield from parameters(f"{name}.{method}", function)
    for config in (olmo_rl.RunConfig, olmo_rl.RewardModelRunConfig, olmo_rl.SftRunConfig):
        keys = [key for key, owner in key_paths(config) if owner.__module__.startswith("olmo_rl")]
        yield from (f"key {config.__name__} {key}" for key in keys)
    yield from (f"recipe {name}" for name in RECIPES)
    commands = build_parser()._subparsers._group_actions[0].choices
    for command in COMMANDS:
        yield from (f"flag {command} {flag}" for action in commands[command]._actions for flag in action.option_strings)


def test_nothing_pinned_is_gone_and_nothing_public_is_unpinned():
    pinned, current = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - current, "this breaks users' programs"
    assert not current - pinned, "add these to public_api.txt if they are meant to be kept for ever"

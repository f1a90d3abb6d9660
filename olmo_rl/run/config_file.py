"""Configs in YAML and JSON files."""

import json
from pathlib import Path
from typing import Any

import yaml

from olmo_rl.data.text import read_text
from olmo_rl.errors import UsageError
from olmo_rl.run.codec import CLASS_KEY, decode, encode
from olmo_rl.run.config import FORMAT, BaseRunConfig, RunConfig


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def config_data(config: BaseRunConfig) -> dict[str, Any]:
    return encode(config, RunConfig)


def config_json(config: BaseRunConfig) -> str:
    return json.dumps(config_data(config), indent=2)


def read_config(path: Path) -> BaseRunConfig:
    return config_from_data(read_config_data(path), path)


def read_config_data(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        data = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, _StrictLoader)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML ({error.problem}).") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(data, dict):
        raise UsageError(f"{path} must hold keys such as 'model' and 'dataset'. See `olmo-rl train tiny --dry-run`.")
    return data


def config_from_data(data: dict[str, Any], path: Path) -> BaseRunConfig:
    """`path` is where the data came from, for messages."""
    data = FORMAT.upgrade(path, data.get("format", FORMAT.version), data) | {"format": FORMAT.version}
    try:
        return decode(data, BaseRunConfig if CLASS_KEY in data else RunConfig)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def whole_config_from_data(data: dict[str, Any], path: Path) -> BaseRunConfig:
    """For one that a run wrote. It names all its callbacks, where a user's file only adds to the usual ones."""
    config = config_from_data(data, path)
    named = data.get("trainer", {}).get("callbacks", config.trainer.callbacks)
    config.trainer.callbacks = {name: callback for name, callback in config.trainer.callbacks.items() if name in named}
    return config

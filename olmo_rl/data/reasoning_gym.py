"""A task of reasoning-gym as a source, named as in `reasoning-gym:countdown?size=500&max_numbers=4`."""

import dataclasses
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

import yaml

from olmo_rl.data.fields import as_json
from olmo_rl.errors import UsageError, require_extra, suggest

PREFIX = "reasoning-gym:"
_REQUEST = "Put your final answer between <answer> and </answer>."
_DEFAULT_SIZES = {"train": 10_000, "test": 200}
_MAX_SIZE = 1_000_000
# The library seeds row i with seed + i, so that seeds close together would share their rows.
_SEED_SPACING = 10 * _MAX_SIZE


def is_task(source: str) -> bool:
    return source.startswith(PREFIX)


def task_name(source: str) -> str:
    return source.removeprefix(PREFIX).partition("?")[0]


def generate_rows(source: str, split: str) -> Iterator[dict[str, Any]]:
    """The ground truth is the library's whole entry, which its scoring needs."""
    require_extra("reasoning_gym", "reasoning-gym", f"The source {source}")
    from reasoning_gym.factory import DATASETS, create_dataset

    task = task_name(source)
    if task not in DATASETS:
        raise UsageError(f"reasoning-gym has no task '{task}'. {suggest(task, DATASETS)}")
    if split not in _DEFAULT_SIZES:
        raise UsageError(f"{source} has the splits train and test, but no '{split}'.")
    options = {"size": _DEFAULT_SIZES[split], "seed": 0} | _options(source, DATASETS[task][1])
    size, seed = options["size"], options["seed"]
    if not (isinstance(size, int) and isinstance(seed, int) and 0 < size <= _MAX_SIZE and seed >= 0):
        raise UsageError(f"{source}: size must be from 1 to {_MAX_SIZE:,}, and seed a whole number from 0.")
    options["seed"] = (2 * seed + (split == "test")) * _SEED_SPACING
    try:
        for entry in create_dataset(task, **options):
            truth = as_json({"task": task, **entry})
            yield {
                "prompt": f"{entry['question'].strip()}\n\n{_REQUEST}",
                "ground_truth": truth,
                "verifier": "reasoning-gym",
            }
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"{source}: the task refuses these options: {error}") from None


def _options(source: str, config_class: Any) -> dict[str, Any]:
    known = [field.name for field in dataclasses.fields(config_class)]
    options = {}
    for name, text in parse_qsl(source.partition("?")[2].replace("+", "%2B"), keep_blank_values=True):
        if name not in known:
            raise UsageError(f"{source}: the task has no option '{name}'. {suggest(name, known)}")
        try:
            options[name] = yaml.safe_load(text)
        except yaml.YAMLError:
            options[name] = text
    return options

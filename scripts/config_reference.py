"""Prints docs/config.md from the config classes and the docstrings under their fields."""

import ast
import dataclasses
import inspect
import json
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

from olmo_rl import RewardModelRunConfig, RunConfig, SftRunConfig
from olmo_rl.cli.recipe_arguments import SHORT_FLAGS
from olmo_rl.field_types import config_fields
from olmo_rl.run.codec import encode
from olmo_rl.train.export_callback import ExportCallback

INTRODUCTION = """\
# Config reference

<!-- Written by `make docs` from the config classes. -->

A recipe is a built-in name (`olmo-rl recipes`), a YAML or JSON file, or a Python file whose `recipe()` returns a
`RunConfig`. A file names only what differs from the defaults below, and `--dry-run` prints the whole result.

```yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
dataset: {sources: [problems.jsonl]}
data_loader: {max_tokens: 256}
train_module:
  optim: {lr: 1e-5}
  scheduler: {type: constant_with_warmup, warmup: 10}
trainer:
  save_folder: runs/mine
  max_duration: {value: 200}
```

On the command line, any key is `--dotted.key=value`. Values are YAML, and a number reaches into a list, as in
`--dataset.sources.0=other.csv`. `type` chooses among OLMo-core's registered optimizers and schedulers, and `_CLASS_`
names any other class, such as a callback; that imports it, so read a config as you would a script.
OLMo-core documents the keys of its own classes.
"""


def docstrings(cls: type) -> dict[str, str]:
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("olmo_rl"):
            body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body  # type: ignore[attr-defined]
            for field, after in zip(body, body[1:], strict=False):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def own_classes(hint: Any) -> Iterator[type]:
    # A class that only extends one of OLMo-core's has no key of ours to describe.
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and docstrings(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from own_classes(argument)


def default(field: dataclasses.Field) -> str:
    value = field.default_factory() if callable(field.default_factory) else field.default
    if value is dataclasses.MISSING:
        return "required"
    if dataclasses.is_dataclass(value):
        return "" if type(value).__module__.startswith("olmo_rl") else f"`{type(value).__name__}`"
    return f"`{json.dumps(encode(value))}`"


def sections(cls: type, key: str, shown: set[type]) -> Iterator[str]:
    if cls in shown:
        return
    shown.add(cls)
    fields, texts = {field.name: field for field in dataclasses.fields(cls)}, docstrings(cls)
    hints = config_fields(cls)
    yield f"\n## {cls.__name__}" + (f": `{key}`" if key else "") + "\n\n| Key | Default | Meaning |\n|---|---|---|"
    yield from (f"| `{name}` | {default(fields[name])} | {texts[name].replace('|', '&#124;')} |" for name in hints)
    for name, hint in hints.items():
        for inner in own_classes(hint):
            is_item = typing.get_origin(hint) in (list, dict)
            yield from sections(inner, f"{key}.{name}".lstrip(".") + ".*" * is_item, shown)


def main() -> None:
    print(INTRODUCTION)
    print("| Short flag | Sets |\n|---|---|")
    print(*(f"| `{flag}` | `{key}` |" for flag, (key, _) in SHORT_FLAGS.items()), sep="\n")
    shown: set[type] = set()
    roots = [
        (RunConfig, ""),
        (ExportCallback, "trainer.callbacks.export"),
        (RewardModelRunConfig, ""),
        (SftRunConfig, ""),
    ]
    for cls, key in roots:
        print(*sections(cls, key, shown), sep="\n")


if __name__ == "__main__":
    main()

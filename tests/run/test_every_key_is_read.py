"""No setting is accepted and then ignored: each key has a reader, and one that another key idles draws a warning."""

import ast
import dataclasses
import functools
import re
import typing
from pathlib import Path

import pytest

import olmo_rl
from olmo_rl.cli.main import main
from olmo_rl.field_types import config_fields
from olmo_rl.recipes.catalog import KNOCK_ON_DEFAULTS, RECIPES
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.idle_settings import warn_of_idle_settings

ONLY_CHECKS = re.compile(r"_?(validate|fixed_settings|warnings).*")
ONLY_REFUSED = ("format", "train_module.pp_config")
"""Any value but the default is an error, so the checks are all that reads them."""


def keys_below(cls, prefix="", section=""):
    """Each key of ours, with its class and the name of its section. It looks inside unions, lists and dicts too."""
    for name, hint in config_fields(cls).items():
        yield prefix + name, cls, section
        pending = [hint]
        while pending:
            hint = pending.pop()
            pending += typing.get_args(hint)
            if dataclasses.is_dataclass(hint) and hint.__module__.startswith("olmo_rl"):
                yield from keys_below(hint, f"{prefix}{name}.", name)


class Reads(ast.NodeVisitor):
    """The attributes that a module reads outside its checks, each with the last name in what it is read from."""

    def __init__(self):
        self.found = set()

    def visit_FunctionDef(self, node):
        if not ONLY_CHECKS.fullmatch(node.name):
            self.generic_visit(node)

    def visit_Attribute(self, node):
        if isinstance(node.ctx, ast.Load):
            self.found.add((ast.unparse(node.value).rpartition(".")[2].lstrip("_"), node.attr))
        self.generic_visit(node)


@functools.cache
def modules():
    found = []
    for file in Path(olmo_rl.__file__).parent.rglob("*.py"):
        # Recipes set keys, and the table of idle settings only looks at them.
        if "recipes" not in file.parts and file.name != "idle_settings.py":
            reads, text = Reads(), file.read_text()
            reads.visit(ast.parse(text))
            found.append((text, reads.found))
    return found


@functools.cache
def every_key():
    classes = {type(olmo_rl.load_recipe(name)) for name in RECIPES}
    return [entry for cls in classes for entry in keys_below(cls) if entry[0] not in ONLY_REFUSED]


def is_read(key, cls, section):
    """Many classes have a `seed` or a `name`, so such a read must be through its section, or beside its class."""
    name = key.rpartition(".")[2]
    namesakes = {other for other_key, other, _ in every_key() if other_key.rpartition(".")[2] == name}
    class_names = "|".join(base.__name__ for base in cls.__mro__ if base.__module__.startswith("olmo_rl"))
    for text, reads in modules():
        owners = {owner for owner, attribute in reads if attribute == name and owner != "args"}
        if section in owners or (owners and namesakes == {cls}):
            return True
        if "self" in owners and re.search(rf"class ({class_names})\b", text):
            return True
        if owners - {"self"} and re.search(rf"\b({class_names})\b", text):
            return True
    return False


def test_something_reads_every_key():
    assert len(every_key()) > 150
    assert sorted({key for key, cls, section in every_key() if not is_read(key, cls, section)}) == []


def test_a_key_that_nothing_reads_would_be_found():
    assert not is_read("data_loader.engine.temperature", olmo_rl.EngineConfig, "engine")
    assert not is_read("never_read", BaseRunConfig, "")


@pytest.mark.parametrize(
    "flag",
    [
        "eval.samples=4",
        "train_module.reference.update_every=5",
        "train_module.loss.kl_estimator=1",
        "data_loader.rewards.overlong_penalty=3",
        "data_loader.engine.gpu_memory=0.5",
        "trainer.load_optim_state=true",
        "data_loader.max_turns=3",
        "data_loader.rewards.judge.temperature=1",
    ],
)
def test_a_setting_that_another_idles_is_named(capsys, flag):
    assert main(["train", "tiny", f"--{flag}", "--dry-run"]) == 0
    assert f"warning: {flag.partition('=')[0]} has no effect" in capsys.readouterr().err


def test_a_verifier_that_no_row_names_is_named(tmp_path, capsys):
    flags = ["--steps=0", f"--save-folder={tmp_path}", "--data_loader.rewards.verifiers.format.weight=0.5"]
    assert main(["train", "tiny", *flags]) == 0
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "has no effect" in line]
    assert "verifiers.format has no effect: the rows are graded by digits" in warning


@pytest.mark.parametrize(
    "flags, warns",
    [([], True), (["--eval.verifier=math"], False), (["--dataset.verifier=[digits, math]"], False)],
)
def test_a_set_that_is_not_graded_as_the_training_data_is_named(tmp_path, capsys, flags, warns):
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 1 + 1?,2\n")
    flags = ["--steps=0", f"--save-folder={tmp_path}/run", f"--eval.sets.sums={tmp_path}/sums.csv", *flags]
    assert main(["train", "tiny", *flags]) == 0
    assert ("'sums' is graded by math, but the training data by digits" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", RECIPES)
def test_no_recipe_has_an_idle_setting(caplog, name):
    warn_of_idle_settings(olmo_rl.load_recipe(name))
    assert not caplog.records


def test_each_knock_on_default_is_printed(capsys):
    assert main(["train", "quickstart", "--data=gsm8k", "--lora-rank=2", "--dry-run"]) == 0
    printed = capsys.readouterr().err
    keys = [key for defaults in KNOCK_ON_DEFAULTS["quickstart"].values() for key in defaults]
    assert keys == ["data_loader.temperature", "eval.sets", "train_module.optim.lr"] and len(KNOCK_ON_DEFAULTS) == 1
    assert all(key in printed for key in keys) and "0.8" in printed and "warning" not in printed

"""From a recipe's name or file to its config."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from olmo_rl.errors import UsageError, suggest

if TYPE_CHECKING:
    from olmo_rl.run.config import BaseRunConfig

RECIPES = {
    "tiny": ("laptop:tiny", "A small random model learns a toy task in seconds. No download."),
    "quickstart": ("laptop:quickstart", "SmolLM2-135M-Instruct learns to answer sums, in minutes on a laptop."),
    "tiny-tools": ("tools:tiny_tools", "A small random model learns a task that needs a tool. No download."),
    "calculator": ("tools:calculator", "SmolLM2-135M-Instruct learns to multiply with a calculator, on a laptop."),
    "basic": ("laptop:basic", "The place to start with your own --data and --model: all else is at its default."),
    "sft": ("sft:sft", "A model learns to write the replies of conversations. Its run is a --model for the others."),
    "reward-model": ("reward_model:reward_model", "SmolLM2-135M-Instruct learns to score replies from ranked pairs."),
    "one-gpu": ("cluster:one_gpu", "Qwen3-0.6B on GSM8K. The learner and vLLM share one GPU."),
    "qwen3-4b-dapo-math": ("cluster:qwen3_4b_dapo_math", "Qwen3-4B on DAPO math: 4 learners and 4 vLLM engines."),
    "qwen3-4b-python-math": ("tools:qwen3_4b_python_math", "Qwen3-4B-Instruct on DAPO math, with the python tool."),
    "olmo3-7b-math": ("cluster:olmo3_7b_math", "OLMo 3 7B on DAPO math, on 4 nodes: 8 learners and 24 engines."),
    "olmo3-7b-think": ("olmo3:think", "Olmo 3 7B Think: math, code, instructions and chat. 4 nodes and a judge."),
    "olmo3-7b-instruct": ("olmo3:instruct", "Olmo 3 7B Instruct: the same four, briefly. 8 nodes and a judge."),
    "olmo3-7b-rlzero-math": ("olmo3:rlzero_math", "Olmo 3 7B RL-Zero: math, from the base model. 9 nodes."),
    "olmo3-7b-rlzero-code": ("olmo3:rlzero_code", "Olmo 3 7B RL-Zero: code, from the base model. 5 nodes."),
    "olmo3-7b-rlzero-if": ("olmo3:rlzero_if", "Olmo 3 7B RL-Zero: following instructions. 5 nodes."),
    "olmo3-7b-rlzero-general": ("olmo3:rlzero_general", "Olmo 3 7B RL-Zero: chat. 5 nodes and a judge."),
    "olmo3-32b-think": ("large:olmo3_32b_think", "Olmo 3 32B Think, at 32,768 tokens. 12 nodes and a judge."),
    "qwen3-30b-a3b-math": ("large:qwen3_30b_a3b_math", "Qwen3-30B-A3B on DAPO math, with routing replay. 4 nodes."),
}
"""Each name's function, and what it does."""

KNOCK_ON_DEFAULTS: dict[str, dict[str, dict[str, object]]] = {
    "quickstart": {
        # Sampled as hot as the sums are, long replies fall apart.
        "dataset.sources": {"data_loader.temperature": 0.8, "eval.sets": {}},
        "model.lora": {"train_module.optim.lr": 3e-4},
    },
}
"""By recipe and key: the other defaults that change when the command line sets that key."""


def load_recipe(recipe: str) -> "BaseRunConfig":
    """A built-in name, a YAML or JSON config, or a Python file with a function `recipe()` that returns a config."""
    from olmo_rl.run.config import BaseRunConfig
    from olmo_rl.run.config_file import read_config
    from olmo_rl.run.stored_config import read_run_config
    from olmo_rl.store.folder import RunFolder

    path = Path(recipe)
    if recipe.lower() in RECIPES:
        return pkgutil.resolve_name(f"olmo_rl.recipes.{RECIPES[recipe.lower()][0]}")()
    if path.suffix.lower() not in (".py", ".json", ".yaml", ".yml"):
        raise UsageError(
            f"'{recipe}' is no built-in recipe, nor a .yaml, .json or .py file. {suggest(recipe, RECIPES)}"
        )
    if not path.is_file():
        raise UsageError(f"The recipe file {recipe} does not exist.")
    run = RunFolder(path.parent)
    if path == run.config and run.metrics.is_file():
        return read_run_config(run)
    sys.path.append(str(path.resolve().parent))  # For the modules beside it that it names.
    if path.suffix.lower() != ".py":
        return read_config(path)
    # Under its own module name, so that the classes it defines can be found again from config.json.
    function = runpy.run_path(str(path), run_name=path.stem).get("recipe")
    config = function() if callable(function) else None
    if not isinstance(config, BaseRunConfig):
        raise UsageError(f"{recipe} must define a function `recipe()` that returns a RunConfig.")
    return config

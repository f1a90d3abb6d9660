"""A config built in Python is held to the same types as one from the command line."""

from pathlib import Path

import numpy as np
import pytest

from olmo_rl import UsageError, load_recipe


def assign(config, key, value):
    *sections, name = key.split(".")
    for section in sections:
        config = getattr(config, section)
    setattr(config, name, value)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("train_module.precision", "bf16", "train_module.precision must be one of auto, float32, bfloat16"),
        ("train_module.loss.average", "tokens", "Did you mean 'token'?"),
        ("data_loader.active_sampling", "false", "must be true or false"),
        ("data_loader.stop_strings", "</answer>", "data_loader.stop_strings must be a list"),
        ("data_loader.max_tokens", 1.5, "must be a whole number"),
        ("data_loader.max_token", 64, "Unknown key 'data_loader.max_token'. Did you mean 'max_tokens'?"),
        ("data_loader.engine", {"kind": "vllm"}, "data_loader.engine must be a config of the class EngineConfig"),
        ("model.lora", 8, "model.lora must be a config of the class LoraConfig or null"),
        ("eval.every", None, "eval.every must be a whole number"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(key, value, message):
    config = load_recipe("tiny")
    assign(config, key, value)
    with pytest.raises(UsageError) as error:
        config.validate()
    assert message in str(error.value)


@pytest.mark.parametrize(
    "key, value",
    [
        ("data_loader.temperature", 1),
        ("data_loader.max_tokens", np.int64(4)),
        ("data_loader.stop_strings", ("a", "b")),
        ("trainer.save_folder", Path("run")),
    ],
)
def test_what_python_takes_for_the_type_is_accepted(key, value):
    config = load_recipe("tiny")
    assign(config, key, value)
    config.validate()

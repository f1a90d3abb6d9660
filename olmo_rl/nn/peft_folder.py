"""An adapter's two files, as PEFT and vLLM read them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.hub import hub_name, model_commit, model_folder
from olmo_rl.store.files import damaged, read_json

SETTINGS_FILE = "adapter_config.json"
TENSORS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTORS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


def base_settings(model: ModelConfig) -> dict[str, Any]:
    """How an adapter names the model that it adapts."""
    name = hub_name(model.source) or str(model_folder(model.source, weights=False).resolve())
    return {"base_model_name_or_path": name, "revision": model_commit(model.source)}


def write_adapter(out: Path, tensors: Mapping[str, Tensor], lora: LoraConfig, base: Mapping[str, Any]) -> None:
    """`tensors` are named `LAYER.lora_a` and `LAYER.lora_b`, after Hugging Face's layers."""
    scalar_head = "score.weight" in tensors
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scalar_head else "CAUSAL_LM",
        **base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({name.split(".")[-2] for name in tensors if name.endswith("lora_a")}),
        "modules_to_save": ["score"] if scalar_head else None,
    }
    renamed = {}
    for name, tensor in tensors.items():
        for ours, theirs in _FACTORS.items():
            name = name.replace(ours, theirs)
        renamed[_PREFIX + name] = tensor
    save_file(renamed, out / TENSORS_FILE, {"format": "pt"})
    (out / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


def read_adapter(folder: Path) -> tuple[dict[str, Tensor], float]:
    """What `write_adapter` was given, and the number that scales each adapter's output."""
    settings = read_json(folder / SETTINGS_FILE)
    try:
        stored = load_file(folder / TENSORS_FILE)
    except (OSError, SafetensorError) as error:
        raise damaged(folder / TENSORS_FILE, error) from error
    tensors = {}
    for name, tensor in stored.items():
        for ours, theirs in _FACTORS.items():
            name = name.replace(theirs, ours)
        tensors[name.removeprefix(_PREFIX)] = tensor
    return tensors, settings["lora_alpha"] / settings["r"]

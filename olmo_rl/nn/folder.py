"""The files of a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError

POINTER_FILE = "checkpoint.json"
"""In a folder that stands for an OLMo-core checkpoint, in place of the weights: where its tensors are."""
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the folder's weights."""
    if (folder / POINTER_FILE).is_file():
        stored = folder / read_fields(folder / POINTER_FILE)["tensors"]
        return [stored / ".metadata", *sorted(stored.glob("*.distcp"))]
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        return [folder / file for file in sorted(set(read_fields(index)["weight_map"].values()))]
    return [folder / "model.safetensors"]


def has_weights(folder: Path) -> bool:
    return all(file.is_file() for file in weight_files(folder))


def read_fields(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UsageError(f"{file} must hold a JSON object.")
    return fields


def write_fields(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n")

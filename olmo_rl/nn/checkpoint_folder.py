"""A small cached model folder that stands for a checkpoint: a config, a tokenizer, and a pointer to its tensors.

Engines and exports need those files. The weights stay where they are, and nothing is written into the checkpoint.
"""

import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.chat_files import ChatFiles, chat_files, save_chat_files
from olmo_rl.nn.download import download
from olmo_rl.nn.folder import POINTER_FILE, TOKENIZER_FILES, has_tokenizer, read_fields, write_fields
from olmo_rl.nn.tiny import tiny_folder
from olmo_rl.nn.tokenizer import read_tokenizer
from olmo_rl.store.cache import cached_folder
from olmo_rl.store.hub import split_revision
from olmo_rl.store.integrity import require_whole
from olmo_rl.store.model_record import recorded_precision
from olmo_rl.store.prompting import read_prompting

log = logging.getLogger(__name__)

_TENSORS = "model_and_optim"
_UNKNOWN_CONTEXT = 32768
"""For a model whose config does not say how long its training sequences were."""


def trained_folder(checkpoint: Path, start: Path) -> Path:
    """For a checkpoint of ours. `start` is a model folder with its config and tokenizer."""
    prompting = read_prompting(checkpoint)
    pointer = {"tensors": str(checkpoint / _TENSORS), "precision": recorded_precision(checkpoint), "no_tokenizer": ""}

    def fill(folder: Path) -> None:
        require_whole(checkpoint)
        shutil.copyfile(start / "config.json", folder / "config.json")
        save_chat_files(start, folder, chat_files(start, prompting))
        write_fields(folder / POINTER_FILE, pointer)

    return _cached([pointer, prompting, _stamps(start), _stamps(checkpoint / _TENSORS, "*")], fill)


def native_folder(
    checkpoint: Path | None, transformer: dict[str, Any] | None = None, tokenizer: str | None = None
) -> Path:
    """For a checkpoint of OLMo-core's own training or, with none, for a `TransformerConfig` with fresh weights."""
    experiment = {}
    if checkpoint is not None and (checkpoint / "config.json").is_file():
        experiment = read_fields(checkpoint / "config.json")
    transformer = transformer or experiment.get("model", experiment)
    if not isinstance(transformer, dict) or "d_model" not in transformer:
        raise UsageError(
            f"{checkpoint} has no config.json with a TransformerConfig under 'model', as OLMo-core's "
            "ConfigSaverCallback writes it. Add that file, or give the TransformerConfig as model.transformer."
        )
    settings = _find(experiment.get("dataset"), "tokenizer") or _find(experiment, "tokenizer") or {}
    if not isinstance(settings, dict):
        settings = {"identifier": settings}
    source, no_tokenizer = _find_tokenizer(checkpoint, tokenizer, settings.get("identifier"))
    context = _find(experiment, "max_sequence_length") or _find(experiment, "sequence_length") or _UNKNOWN_CONTEXT
    pointer = {"tensors": str(checkpoint / _TENSORS) if checkpoint else _TENSORS, "no_tokenizer": no_tokenizer}

    def fill(folder: Path) -> None:
        from olmo_rl.nn import native  # It imports OLMo-core, which an engine's process does without.

        name = str(checkpoint or "the TransformerConfig")
        config = native.read_transformer_config(transformer, name)
        hf_config = native.hf_config_of(config, name, context)
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(hf_config, key, settings.get(key))
        if source is not None:
            _add_tokenizer(source, folder, hf_config)
        hf_config.save_pretrained(folder)
        write_fields(folder / POINTER_FILE, pointer)
        if checkpoint is None:
            native.save_fresh_weights(config, folder / _TENSORS)

    return _cached([pointer, transformer, settings, context, source and _stamps(source)], fill)


def _find_tokenizer(checkpoint: Path | None, given: str | None, identifier: str | None) -> tuple[Path | None, str]:
    """Its folder, or why there is none. A learner that is given token ids needs none, so that is no error yet."""
    if given is not None:
        return tokenizer_folder(given), ""
    if checkpoint is None:
        _warn_of_byte_tokenizer()
        return tokenizer_folder("tiny"), ""
    for folder in (checkpoint, checkpoint / "tokenizer", checkpoint.parent / "tokenizer"):
        if has_tokenizer(folder):
            return folder, ""
    if not identifier:
        return None, "Its config.json names none."
    return _try_tokenizer(identifier)


@functools.cache
def _try_tokenizer(identifier: str) -> tuple[Path | None, str]:
    try:
        return tokenizer_folder(identifier), ""
    except UsageError as error:
        return None, str(error)


def tokenizer_folder(name: str) -> Path:
    """Of a hub name or a path that need hold no model."""
    folder = Path(name).expanduser()
    if name == "tiny":
        return tiny_folder("tiny-qwen3")
    if not folder.exists() and not name.startswith(("/", ".", "~")):
        folder = download(*split_revision(name), weights=False, main_file="tokenizer_config.json")
    if not has_tokenizer(folder):
        raise UsageError(f"There is no tokenizer in '{name}'. Give a hub name, or a folder from `save_pretrained`.")
    return folder.resolve()


@functools.cache
def _warn_of_byte_tokenizer() -> None:
    log.warning("A TransformerConfig names no tokenizer: using a byte-level one. Set model.tokenizer for another.")


def _add_tokenizer(source: Path, folder: Path, hf_config: Any) -> None:
    tokenizer = read_tokenizer(source)
    if len(tokenizer) > hf_config.vocab_size:
        raise UsageError(
            f"The tokenizer in {source} has {len(tokenizer):,} tokens, and the model only {hf_config.vocab_size:,}. "
            "Name the model's own with model.tokenizer."
        )
    # Pre-training ended each document with the config's EOS, and a chat tokenizer may name another.
    stops = [token for token in (tokenizer.eos_token_id, hf_config.eos_token_id) if token is not None]
    save_chat_files(source, folder, ChatFiles(stop_tokens=list(dict.fromkeys(stops))))


def _find(section: Any, key: str) -> Any:
    """The value of this key nearest the top of an experiment's config, whose layout is each script's own."""
    sections = [section]
    for each in sections:
        if isinstance(each, Mapping):
            if each.get(key) is not None:
                return each[key]
            sections += each.values()
        elif isinstance(each, list):
            sections += each
    return None


def _stamps(folder: Path, *patterns: str) -> list[tuple[str, int, int]]:
    """What changes when the files do. By default, those of the config and the tokenizer."""
    names = patterns or ("config.json", "generation_config.json", *TOKENIZER_FILES)
    files = sorted(file for name in names for file in folder.glob(name))
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _cached(inputs: list[Any], fill: Callable[[Path], None]) -> Path:
    key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
    return cached_folder(f"checkpoints-v1/{key}", fill)

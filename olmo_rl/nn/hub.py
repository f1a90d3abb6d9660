"""From a model's name to its folder, config and tokenizer. No code from a model's repository is ever run."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError, suggest
from olmo_rl.nn.families import read_hf_config
from olmo_rl.nn.presets import PUBLISHED, RANDOM, preset_name, random_preset_config
from olmo_rl.nn.tiny import TINY_MODELS, random_model_folder, tiny_folder
from olmo_rl.store.hub import cause_of, fetching, split_revision, with_retries

log = logging.getLogger(__name__)

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_PROBE = " Add 12345 and 30.5,\n\n\tthen  it's \\frac{x²}{2}!\r\nI'LL e\u0301 é 数学 🙂 "
"""Text on which tokenizers that split, normalize or decode differently disagree."""


def model_folder(name: str, *, weights: bool = True) -> Path:
    """The local folder of a hub model, a folder, an OLMo-core preset or a built-in tiny model.

    With `weights=False`, only the config and the tokenizer are fetched. A hub model's name may end in `@revision`.
    """
    name, revision = split_revision(str(name))
    if revision and not hub_name(name):
        raise UsageError(f"The model '{name}' is not on the hub, so it has no revision '{revision}'. Remove that.")
    folder = Path(name).expanduser()
    built_in = "tiny-qwen3" if name.lower() == "tiny" else name.lower()
    if built_in in TINY_MODELS:
        folder = tiny_folder(built_in)
    elif repository := hub_name(name):
        folder = _download(repository, revision, weights)
    elif preset := preset_name(name):
        _warn_of_random_weights(preset)
        folder = random_model_folder(preset, lambda: random_preset_config(preset))
    elif not name or not ("/" in name or folder.exists()):
        raise UsageError(
            f"Unknown model '{name}': give a hub name (owner/model), a folder, a supported preset or a tiny model. "
            + suggest(name, ["tiny", *TINY_MODELS, *PUBLISHED, *RANDOM])
        )
    elif (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise UsageError(f"'{name}' holds an adapter, not a whole model. Export it with --merge.")
    elif not (folder / "config.json").is_file():
        raise UsageError(f"The model '{name}' is not a Hugging Face model folder: there is no {folder}/config.json.")
    if weights and not _has_weights(folder):
        raise UsageError(
            f"The model '{name}' has no complete model*.safetensors files. Save it with `save_pretrained`."
        )
    return folder


@functools.cache
def _warn_of_random_weights(preset: str) -> None:
    log.warning("The preset %s has no published weights: using random ones, with a byte-level tokenizer.", preset)


def hub_name(name: str) -> str | None:
    """The hub repository that a name stands for, if any. An owner/model that exists as a path is a folder."""
    name = split_revision(name)[0]
    if name.count("/") == 1 and not name.startswith(("/", ".", "~")) and not Path(name).exists():
        return name
    return PUBLISHED.get(preset_name(name) or "")


def model_commit(name: str) -> str | None:
    """The hub's commit that this name loads. A folder has none."""
    return model_folder(name, weights=False).name if hub_name(name) else None


def load_hf_config(name: str) -> Any:
    """The transformers config. Architectures that the learner cannot build are refused."""
    return read_hf_config(_read_json(model_folder(name, weights=False) / "config.json"), name)


def context_length(hf_config: Any) -> int:
    """How many positions the model was made for. A config that adds RoPE scaling may leave the old number in place."""
    rope = hf_config.rope_parameters.get("full_attention", hf_config.rope_parameters)
    positions = hf_config.max_position_embeddings
    if rope["rope_type"] in ("yarn", "linear") and rope.get("factor"):
        return max(positions, int(rope["factor"] * rope.get("original_max_position_embeddings", positions)))
    return positions


def load_tokenizer(name: str) -> Any:
    """The model's transformers tokenizer. It gives the ids and the text that the model's `tokenizer.json` gives."""
    from transformers import AutoTokenizer, TokenizersBackend

    folder = model_folder(name, weights=False)
    # Without its files, transformers builds an empty tokenizer and says nothing.
    if not _has_tokenizer(folder):
        raise UsageError(f"The model '{name}' has no tokenizer. Save one into {folder} with `save_pretrained`.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A model's own class takes only the vocabulary from the file, and splits text as that model usually does.
        if type(tokenizer) is not TokenizersBackend and not _follows_file(tokenizer, folder / "tokenizer.json"):
            tokenizer = TokenizersBackend.from_pretrained(folder, **tokenizer.special_tokens_map)
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise UsageError(f"The tokenizer in {folder} cannot be read ({cause_of(error)}). Save it again.") from error
    return tokenizer


def _follows_file(tokenizer: Any, file: Path) -> bool:
    from tokenizers import Tokenizer

    if not file.is_file():
        return True
    stored = Tokenizer.from_file(str(file))
    stored.no_truncation()
    stored.no_padding()
    for text in (_PROBE, _PROBE.strip()):
        ids = stored.encode(text, add_special_tokens=False).ids
        if tokenizer.encode(text, add_special_tokens=False) != ids:
            return False
        if tokenizer.decode(ids, clean_up_tokenization_spaces=False) != stored.decode(ids, skip_special_tokens=False):
            return False
    return True


def stop_tokens(name: str) -> tuple[int, ...]:
    """The end-of-sequence ids of the tokenizer and of the generation config."""
    generation = model_folder(name, weights=False) / "generation_config.json"
    listed = _read_json(generation if generation.is_file() else generation.with_name("config.json")).get("eos_token_id")
    ids = [load_tokenizer(name).eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return tuple(dict.fromkeys(token for token in ids if token is not None))


def _download(repository: str, revision: str | None, weights: bool) -> Path:
    """The cache comes first, so that a run works offline, and only the first of a job's processes asks the hub."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    patterns = _TEXT_FILES + (_WEIGHT_FILES if weights else [])
    with fetching(repository):
        try:
            cached = try_to_load_from_cache(repository, "config.json", revision=revision)
            if isinstance(cached, str):
                # The weights must come from the commit of the config, even if its branch has moved on since.
                folder = Path(cached).parent
                revision = folder.name
                if _is_fetched(repository, folder, weights):
                    return folder
            fetch = functools.partial(snapshot_download, repository, revision=revision, allow_patterns=patterns)
            folder = Path(with_retries(repository, fetch))
        except Exception as error:  # The hub's client raises many kinds, its HTTP library's among them.
            raise UsageError(
                f"The model '{repository}' is not a folder, and could not be fetched from the Hugging Face hub "
                f"({cause_of(error)}). Check the name, the revision and the connection; a gated model needs HF_TOKEN."
            ) from error
    if not (folder / "config.json").is_file():
        raise UsageError(f"The hub repository '{repository}' has no config.json, so it is not a transformers model.")
    return folder


def _is_fetched(repository: str, folder: Path, weights: bool) -> bool:
    from huggingface_hub import snapshot_download

    try:
        # This fails if a download was cut short: without it, a missing chat template would go unnoticed.
        snapshot_download(repository, revision=folder.name, allow_patterns=_TEXT_FILES, local_files_only=True)
    except OSError:
        return False
    return _has_tokenizer(folder) and (not weights or _has_weights(folder))


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold."""
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        return [folder / file for file in sorted(set(_read_json(index)["weight_map"].values()))]
    return [folder / "model.safetensors"]


def _has_weights(folder: Path) -> bool:
    return all(file.is_file() for file in weight_files(folder))


def _read_json(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UsageError(f"{file} must hold a JSON object.")
    return fields

"""From a model's name to its folder, config and tokenizer. No code from a model's repository is ever run."""

import functools
import logging
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError, suggest
from olmo_rl.nn.checkpoint_folder import native_folder, trained_folder
from olmo_rl.nn.download import download
from olmo_rl.nn.families import read_hf_config
from olmo_rl.nn.folder import POINTER_FILE, has_tokenizer, has_weights, read_fields
from olmo_rl.nn.presets import PUBLISHED, RANDOM, preset_name, random_preset_config
from olmo_rl.nn.tiny import TINY_MODELS, random_model_folder, tiny_folder
from olmo_rl.nn.tokenizer import read_stop_tokens, read_tokenizer
from olmo_rl.store.folder import find_checkpoint
from olmo_rl.store.hub import split_revision
from olmo_rl.store.model_record import has_model_record, read_model_record
from olmo_rl.store.origin import Origin

log = logging.getLogger(__name__)

RANDOM_WEIGHTS = "random"
"""The name of a model that a `TransformerConfig` describes and no checkpoint holds."""


def model_folder(name: str, *, weights: bool = True) -> Path:
    """The local folder of a hub model, a folder, a checkpoint, a run, an OLMo-core preset or a built-in tiny model.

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
        folder = download(repository, revision, weights)
    elif preset := preset_name(name):
        _warn_of_random_weights(preset)
        folder = random_model_folder(preset, lambda: random_preset_config(preset))
    elif not name or not ("/" in name or folder.exists()):
        raise UsageError(
            f"Unknown model '{name}': give a hub name (owner/model), a folder, a supported preset or a tiny model. "
            + suggest(name, ["tiny", *TINY_MODELS, *PUBLISHED, *RANDOM])
        )
    elif checkpoint := checkpoint_at(name):
        folder = _own_folder(checkpoint) if has_model_record(checkpoint) else native_folder(checkpoint)
    elif (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise UsageError(f"'{name}' holds an adapter, not a whole model. Export it with --merge.")
    elif not (folder / "config.json").is_file():
        raise UsageError(
            f"The model '{name}' is no Hugging Face folder, checkpoint or run: there is no {folder}/config.json."
        )
    if weights and not has_weights(folder):
        raise UsageError(
            f"The model '{name}' has no complete model*.safetensors files. Save it with `save_pretrained`."
        )
    return folder


def model_source(
    name: str, revision: str | None = None, transformer: dict[str, Any] | None = None, tokenizer: str | None = None
) -> str:
    """One name for what these fields of a `ModelConfig` say, as `model_folder` and the loaders take it."""
    if revision is not None:
        return f"{split_revision(name)[0]}@{revision}"
    if transformer is None and tokenizer is None:
        return name
    checkpoint = checkpoint_at(name)
    if name == RANDOM_WEIGHTS and transformer is not None:
        checkpoint = None
    elif checkpoint is None or has_model_record(checkpoint):
        raise UsageError(
            f"model.transformer and model.tokenizer describe a checkpoint of OLMo-core's own training, and '{name}' "
            f"is none. Remove them or, for a TransformerConfig with fresh weights, name the model '{RANDOM_WEIGHTS}'."
        )
    return str(native_folder(checkpoint, transformer, tokenizer))


def checkpoint_at(name: str) -> Path | None:
    """The checkpoint that a path stands for: a `step{N}` folder, its `model_and_optim`, or a run's last one."""
    path = Path(name).expanduser().resolve()
    if not path.is_dir() or (path / POINTER_FILE).is_file() or has_weights(path):
        return None
    return find_checkpoint(path.parent if path.name == "model_and_optim" else path)


def _own_folder(checkpoint: Path) -> Path:
    """For a checkpoint of ours. Its export, or else the model that it started from, has the config and tokenizer."""
    model = read_model_record(checkpoint)
    export = checkpoint.parent / "hf" / checkpoint.name
    if model.get("lora") is not None:
        if export.is_dir():
            return export
        raise UsageError(
            f"{checkpoint} holds adapters, not a whole model. Give the folder that this writes: "
            f"olmo-rl export {checkpoint} OUT --merge"
        )
    if export.is_dir():
        return trained_folder(checkpoint, export)
    origin = Origin.read(checkpoint)
    name, revision = (origin.name, origin.commit) if origin else (model["name"], None)
    start = model_source(name, revision, model.get("transformer"), model.get("tokenizer"))
    return trained_folder(checkpoint, model_folder(start, weights=False))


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
    return read_hf_config(read_fields(model_folder(name, weights=False) / "config.json"), name)


def context_length(hf_config: Any) -> int:
    """How many positions the model was made for. A config that adds RoPE scaling may leave the old number in place."""
    rope = hf_config.rope_parameters.get("full_attention", hf_config.rope_parameters)
    positions = hf_config.max_position_embeddings
    if rope["rope_type"] in ("yarn", "linear") and rope.get("factor"):
        return max(positions, int(rope["factor"] * rope.get("original_max_position_embeddings", positions)))
    return positions


def load_tokenizer(name: str) -> Any:
    """The model's transformers tokenizer. It gives the ids and the text that the model's `tokenizer.json` gives."""
    folder = model_folder(name, weights=False)
    # Without its files, transformers builds an empty tokenizer and says nothing.
    if has_tokenizer(folder):
        return read_tokenizer(folder)
    if (folder / POINTER_FILE).is_file():
        pointer = read_fields(folder / POINTER_FILE)
        raise UsageError(
            f"There is no tokenizer for the checkpoint {Path(pointer['tensors']).parent}. {pointer['no_tokenizer']} "
            "Name one with model.tokenizer, or save one into a folder `tokenizer` in the checkpoint."
        )
    raise UsageError(f"The model '{name}' has no tokenizer. Save one into {folder} with `save_pretrained`.")


def stop_tokens(name: str) -> tuple[int, ...]:
    """The end-of-sequence ids of the tokenizer and of the generation config."""
    return read_stop_tokens(model_folder(name, weights=False), load_tokenizer(name))

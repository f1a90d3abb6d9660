"""Writing a Hugging Face folder: the starting folder's own files, with only what training changed.

Saving the config and the tokenizer anew would put them in transformers 5's layout, which version 4 misreads.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from olmo_core.distributed.utils import barrier, get_rank
from safetensors import SafetensorError
from safetensors.torch import save_file

from olmo_rl.nn.hub import load_hf_config, load_tokenizer, model_folder
from olmo_rl.store.files import read_json, write_error
from olmo_rl.store.prompting import PROMPTING_FILE, write_prompting
from olmo_rl.types import Weights

SHARD_BYTES = 2 * 1024**3
"""The most that an export holds in memory, unless one tensor is larger."""
_CONFIGS = ("config.json", "adapter_config.json")
_REPLACED = (
    *_CONFIGS,  # They go first and come back last, so that half an export does not load.
    *("model*.safetensors*", "adapter_model.safetensors"),
    *("chat_template.jinja", "generation_config.json", PROMPTING_FILE),
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


class ChatFiles(NamedTuple):
    """How an export is to be prompted. What is None stays as in the starting folder."""

    template: str | None = None
    stop_tokens: Sequence[int] | None = None
    prompting: Mapping[str, Any] | None = None
    """The run's own settings, for `olmo-rl eval`."""


def save_hf_folder(weights: Weights, hf_config: Any, start: str, out: Path, chat: ChatFiles | None = None) -> None:
    """Writes a folder that transformers loads, from the model named `start`. Every rank calls it, and rank 0 writes."""
    if get_rank() == 0:
        with whole_folder(Path(out)) as draft:
            dtype = _write_weights(weights, draft)
            save_chat_files(start, draft, chat or ChatFiles())
            _write_json(draft / "config.json", _config_fields(start, hf_config, dtype))
    else:
        for _ in weights.tensors():
            pass
    barrier()


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A folder to write in, whose files appear in `out` once all are written: half an export must not pass for one."""
    exists = out.is_dir()
    draft = out / ".unfinished" if exists else out.with_name(f".{out.name}.unfinished")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        if exists:
            for pattern in _REPLACED:
                for stale in out.glob(pattern):
                    stale.unlink()
            for file in sorted(draft.iterdir(), key=lambda file: file.name in _CONFIGS):
                file.replace(out / file.name)
        else:
            draft.rename(out)
    except (OSError, SafetensorError) as error:
        raise write_error(out, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_chat_files(start: str, out: Path, chat: ChatFiles) -> None:
    """Writes the tokenizer, its template and the generation config."""
    folder, tokenizer = model_folder(start, weights=False), load_tokenizer(start)
    for name in (*_TOKENIZER_FILES, "chat_template.jinja", "generation_config.json"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)

    settings = read_json(out / "tokenizer_config.json") if (out / "tokenizer_config.json").is_file() else {}
    if type(tokenizer).__name__ == "TokenizersBackend":
        # Under this name both versions of transformers follow tokenizer.json, as training did.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings = tokenizer.special_tokens_map | settings
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 4 takes only a dict under this key.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if chat.template is not None:
        (out / "chat_template.jinja").write_bytes(chat.template.encode())
        if "chat_template" in settings:
            settings["chat_template"] = chat.template
    _write_json(out / "tokenizer_config.json", settings)

    if chat.stop_tokens is not None:
        generation = out / "generation_config.json"
        fields = read_json(generation) if generation.is_file() else {}
        fields.pop("_from_model_config", None)  # With it, version 4 may take config.json's EOS in place of these.
        _write_json(generation, fields | {"eos_token_id": list(chat.stop_tokens)})
    if chat.prompting is not None:
        write_prompting(out, chat.prompting)


def _config_fields(start: str, hf_config: Any, dtype: torch.dtype) -> dict[str, Any]:
    fields = read_json(model_folder(start, weights=False) / "config.json")
    before = load_hf_config(start).to_dict()
    fields |= {key: value for key, value in hf_config.to_dict().items() if value != before.get(key)}
    fields["tie_word_embeddings"] = hf_config.tie_word_embeddings
    for key in {"dtype", "torch_dtype"} & fields.keys() or {"dtype"}:
        fields[key] = str(dtype).removeprefix("torch.")

    # Each version silently falls back to defaults where its own keys for RoPE are absent.
    rope = hf_config.rope_parameters
    by_layer = "full_attention" in rope
    if "rope_parameters" in fields:
        scaling = dict(rope["full_attention"] if by_layer else rope)
        fields["rope_theta"] = scaling.pop("rope_theta")
        if scaling["rope_type"] != "default":
            fields["rope_scaling"] = scaling
        if hf_config.model_type == "gemma3_text":
            fields["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if by_layer:
        fields["rope_parameters"] = rope
    return fields


def _write_weights(weights: Weights, out: Path) -> torch.dtype:
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(weights), 1):
        file = "model.safetensors" if len(shard) == len(weights.shapes) else f"model-{number:05}.safetensors"
        save_file(shard, out / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        dtype = next(iter(shard.values())).dtype
        shard.clear()
    if len(set(files.values())) > 1:
        _write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
    return dtype


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights.tensors():
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
    yield shard


def _write_json(file: Path, fields: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n")

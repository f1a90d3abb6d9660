"""Writing a Hugging Face folder: the starting folder's own files, with only what training changed.

Saving the config and the tokenizer anew would put them in transformers 5's layout, which version 4 misreads.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.utils import barrier, get_rank
from safetensors import SafetensorError
from safetensors.torch import save_file

from olmo_rl.nn.chat_files import ChatFiles, save_chat_files
from olmo_rl.nn.folder import write_fields
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.store.files import read_json, write_error
from olmo_rl.store.prompting import PROMPTING_FILE
from olmo_rl.types import Weights

SHARD_BYTES = 2 * 1024**3
"""The most that an export holds in memory, unless one tensor is larger."""
_CONFIGS = ("config.json", "adapter_config.json")
_REPLACED = (
    *_CONFIGS,  # They go first and come back last, so that half an export does not load.
    *("model*.safetensors*", "adapter_model.safetensors"),
    *("chat_template.jinja", "generation_config.json", PROMPTING_FILE),
)


def save_hf_folder(
    weights: Weights,
    hf_config: Any,
    start: str,
    out: Path,
    chat: ChatFiles | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes a folder that transformers loads, from the model named `start`. Every rank calls it, and rank 0 writes."""
    if get_rank() == 0:
        with whole_folder(Path(out)) as draft:
            _write_weights(weights, draft, dtype)
            save_chat_files(model_folder(start, weights=False), draft, chat or ChatFiles())
            write_fields(draft / "config.json", _config_fields(start, hf_config, dtype))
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


def _write_weights(weights: Weights, out: Path, dtype: torch.dtype) -> None:
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(weights, dtype), 1):
        file = "model.safetensors" if len(shard) == len(weights.shapes) else f"model-{number:05}.safetensors"
        save_file(shard, out / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(set(files.values())) > 1:
        write_fields(out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _shards(weights: Weights, dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights.tensors():
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.detach().to("cpu", dtype).contiguous()
        size += tensor.nbytes
    yield shard

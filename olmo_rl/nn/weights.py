"""Hugging Face model folders, read and written a piece at a time."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.utils import barrier, get_rank
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_tokenizer, model_folder, weight_files
from olmo_rl.store.files import write_error
from olmo_rl.types import Weights

SHARD_BYTES = 2 * 1024**3
"""The most that an export holds in memory, unless one tensor is larger."""
_MODEL_FILES = ("config.json", "adapter_config.json", "model*.safetensors*", "adapter_model.safetensors")
"""What an export replaces. The configs go first and come back last."""


class FolderWeights:
    """The `Weights` in a folder's safetensors files."""

    def __init__(self, folder: Path):
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        tied = json.loads((Path(folder) / "config.json").read_bytes()).get("tie_word_embeddings", False)
        for file in weight_files(Path(folder)):
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        # Some checkpoints also store a tied head, and old ones their rotary frequencies.
                        if not (tied and name == "lm_head.weight") and not name.endswith("inv_freq"):
                            self._files[name] = file
                            self.shapes[name] = tuple(tensors.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UsageError(f"Cannot read {file} ({error}). Download or save the model again.") from error

    def read(self, name: str) -> torch.Tensor:
        """One tensor, mapped from its file: only the pages that are used take memory."""
        with safe_open(self._files[name], "pt") as tensors:
            return tensors.get_tensor(name)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.read(name)) for name in self.shapes)


def save_hf_folder(
    weights: Weights, hf_config: Any, tokenizer_from: str, out: Path, chat_template: str | None = None
) -> None:
    """Writes a folder that transformers loads. Every rank calls it, and rank 0 writes."""
    if get_rank() == 0:
        with whole_folder(Path(out)) as draft:
            _write_folder(weights, hf_config, tokenizer_from, draft, chat_template)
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
            for pattern in _MODEL_FILES:
                for stale in out.glob(pattern):
                    stale.unlink()
            for file in sorted(draft.iterdir(), key=lambda file: file.name in _MODEL_FILES):
                file.replace(out / file.name)
        else:
            draft.rename(out)
    except (OSError, SafetensorError) as error:
        raise write_error(out, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_tokenizer(model_name: str, out: Path, chat_template: str | None) -> None:
    """Copies a model's tokenizer, with another chat template if one is given."""
    tokenizer = load_tokenizer(model_name)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(out)


def _write_folder(weights: Weights, hf_config: Any, tokenizer_from: str, out: Path, chat_template: str | None) -> None:
    hf_config = copy.deepcopy(hf_config)
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(weights), 1):
        file = "model.safetensors" if len(shard) == len(weights.shapes) else f"model-{number:05}.safetensors"
        save_file(shard, out / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        hf_config.dtype = next(iter(shard.values())).dtype
        shard.clear()
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    save_tokenizer(tokenizer_from, out, chat_template)
    generation = model_folder(tokenizer_from, weights=False) / "generation_config.json"
    if generation.is_file():
        shutil.copyfile(generation, out / generation.name)
    hf_config.save_pretrained(out)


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

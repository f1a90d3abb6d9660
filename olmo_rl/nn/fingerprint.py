"""A short name for a model's weights, by their content: the same in any folder, and however they are sharded."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from olmo_rl.errors import UsageError
from olmo_rl.nn.folder import POINTER_FILE, weight_files
from olmo_rl.nn.hub import model_folder
from olmo_rl.nn.weights import FolderWeights

SMALL_MODEL_BYTES = 2 * 1024**3
_PIECES, _PIECE_BYTES = 16, 64 * 1024
"""What is read of each tensor in a larger model. Any training changes nearly every value of what it trains."""


def weights_fingerprint(name: str) -> str:
    """Reads all of a model of up to 2 GiB, and of a larger one a megabyte spread over each tensor."""
    folder = model_folder(name)
    tensors = _checkpoint_tensors(folder) if (folder / POINTER_FILE).is_file() else _mapped_tensors(folder)
    whole = sum(tensor.nbytes for tensor in tensors.values()) <= SMALL_MODEL_BYTES
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for piece in _pieces(tensor.flatten().view(torch.uint8), whole):
            digest.update(xxhash.xxh3_64_digest(piece.numpy().data))
    return digest.hexdigest()[:16]


def settings_fingerprint(name: str) -> str:
    """Of the model's config and tokenizer."""
    digest = xxhash.xxh3_64()
    for file in ("config.json", "tokenizer.json"):
        path = model_folder(name, weights=False) / file
        digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.hexdigest()


def _mapped_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Only the pages that are used are read."""
    tensors: dict[str, torch.Tensor] = {}
    for file in weight_files(folder):
        try:
            with safe_open(file, "pt") as stored:
                tensors |= {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise UsageError(f"Cannot read {file} ({error}). Download or save the model again.") from error
    return tensors


def _checkpoint_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors can only be read whole, so a large one gives its norms and its first block."""
    weights = FolderWeights(folder)
    names = list(weights.shapes)
    if 4 * sum(map(math.prod, weights.shapes.values())) > SMALL_MODEL_BYTES:
        names = [name for name in names if len(weights.shapes[name]) == 1 or ".layers.0.self_attn." in name]
    return {name: weights.read(name) for name in names}


def _pieces(data: torch.Tensor, whole: bool) -> Iterable[torch.Tensor]:
    if whole or len(data) <= _PIECES * _PIECE_BYTES:
        return [data]
    stride = (len(data) - _PIECE_BYTES) // (_PIECES - 1)
    return [data[index * stride :][:_PIECE_BYTES] for index in range(_PIECES)]

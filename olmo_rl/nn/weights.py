"""The weights in a Hugging Face model folder, read a piece at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import weight_files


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

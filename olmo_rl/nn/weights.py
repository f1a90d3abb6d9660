"""The weights in a Hugging Face model folder, read a piece at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from olmo_rl.errors import UsageError
from olmo_rl.nn.folder import POINTER_FILE, weight_files
from olmo_rl.nn.hub import load_hf_config

_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class _Place(NamedTuple):
    file: Path
    name: str
    part: Any
    """An index into that tensor."""


class FolderWeights:
    """The `Weights` in a folder's safetensors files, or in the OLMo-core checkpoint that it stands for."""

    def __init__(self, folder: Path):
        self._places: dict[str, _Place] = {}
        self._checkpoint = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        if Path(folder, POINTER_FILE).is_file():
            from olmo_rl.nn.checkpoint_weights import CheckpointWeights  # An engine's process imports no OLMo-core.

            self._checkpoint = CheckpointWeights(Path(folder))
            self.shapes = dict(self._checkpoint.shapes)
        else:
            self._index_files(Path(folder))
        if _HEAD in self.shapes and load_hf_config(str(Path(folder).absolute())).tie_word_embeddings:
            self._drop_tied_head(folder)

    def _index_files(self, folder: Path) -> None:
        for file in weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        self._note(file, name, tuple(tensors.get_slice(name).get_shape()))
            except (SafetensorError, OSError) as error:
                raise UsageError(f"Cannot read {file} ({error}). Download or save the model again.") from error

    def _note(self, file: Path, name: str, shape: tuple[int, ...]) -> None:
        """Published files have a tensor for each expert. transformers' own state dict stacks them: that is undone."""
        layer, _, projection = name.rpartition(".")
        if layer.endswith(".experts") and projection in _STACKED and len(shape) == 3:
            parts = _STACKED[projection]
            rows = shape[1] // len(parts)
            for expert in range(shape[0]):
                for number, part in enumerate(parts):
                    key = f"{layer}.{expert}.{part}.weight"
                    self._places[key] = _Place(file, name, (expert, slice(number * rows, (number + 1) * rows)))
                    self.shapes[key] = (rows, shape[2])
        elif projection != "inv_freq":  # Old checkpoints store their rotary frequencies.
            self._places[name], self.shapes[name] = _Place(file, name, ()), shape

    def _drop_tied_head(self, folder: Path) -> None:
        """A tied head may be stored as a copy of the embeddings."""
        if _EMBEDDINGS in self.shapes and not torch.equal(self.read(_HEAD), self.read(_EMBEDDINGS)):
            raise UsageError(
                f"The config in {folder} ties the output head to the embeddings, but the stored {_HEAD} differs "
                'from them. To use that head, set "tie_word_embeddings": false in its config.json.'
            )
        del self.shapes[_HEAD]

    def read(self, name: str) -> torch.Tensor:
        """One tensor, mapped from its file: only the pages that are used take memory.

        With a `*` for the expert's number, it is all experts' tensors, one below the other.
        """
        if self._checkpoint is not None:
            return self._checkpoint.read(name)
        if "*" in name:
            names = (name.replace("*", str(expert)) for expert in itertools.count())
            return torch.cat([self.read(part) for part in itertools.takewhile(self.shapes.__contains__, names)])
        place = self._places[name]
        with safe_open(place.file, "pt") as tensors:
            return tensors.get_tensor(place.name)[place.part]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.read(name)) for name in self.shapes)

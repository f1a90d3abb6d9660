"""The weights in an OLMo-core checkpoint, read in place, a tensor at a time, whatever the ranks that saved it."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from olmo_core.distributed.checkpoint import RemoteFileSystemReader
from torch.distributed.checkpoint.api import CheckpointException

from olmo_rl.errors import UsageError
from olmo_rl.nn.architecture import hf_name, hf_parts
from olmo_rl.nn.folder import POINTER_FILE, read_fields
from olmo_rl.nn.hub import load_hf_config

# torch's checkpointer warns on every save and load by one process, which is the normal case here.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

HEAD = "lm_head.w_out.weight"
HEAD_IS_A_COPY = "head_is_a_copy"
"""A key of our checkpoints: the model's head is tied, and is stored only because OLMo-core's loader asks for it."""


class StoredTensors:
    """The model's tensors in a `model_and_optim` folder, under OLMo-core's names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = RemoteFileSystemReader(folder)
        try:
            entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        except Exception as error:  # A cut pickle raises one of many kinds.
            raise self._damaged(error) from error
        self.shapes = {}
        for key, entry in entries.items():
            if key.startswith("model.") and hasattr(entry, "size"):
                self.shapes[key.removeprefix("model.")] = tuple(entry.size)
        if HEAD_IS_A_COPY in entries:
            del self.shapes[HEAD]

    def read(self, name: str) -> torch.Tensor:
        """In float32."""
        state = {f"model.{name}": torch.empty(self.shapes[name])}
        try:
            dcp.load(state, storage_reader=self._reader, no_dist=True)
        except CheckpointException as error:
            raise self._damaged(f"{name} cannot be read") from error
        return state[f"model.{name}"]

    def _damaged(self, cause: object) -> UsageError:
        return UsageError(f"The checkpoint {self._folder.parent} is damaged or unfinished ({cause}). Copy it again.")


class CheckpointWeights:
    """The same under Hugging Face names, for a folder that stands for a checkpoint."""

    def __init__(self, folder: Path) -> None:
        pointer = read_fields(folder / POINTER_FILE)
        self._stored = StoredTensors(folder / pointer["tensors"])
        self._trained_in = getattr(torch, pointer.get("precision") or "float32")
        hf_config = load_hf_config(str(folder.absolute()))
        self._names: dict[str, str] = {}
        """OLMo-core's name of each stored tensor. That of a layer's experts has a `*` for their number."""
        self._experts: dict[str, tuple[str, slice]] = {}
        """For each expert's tensor: the stack that holds it, and its rows there."""
        self._last_stack: tuple[str, torch.Tensor] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in self._stored.shapes.items():
            try:
                key, parts = hf_name(name, hf_config), hf_parts(name, hf_config)
            except (KeyError, ValueError):
                key, parts = name, [name]  # The loader refuses it by name, as a tensor with no place in the model.
            self._names[key] = name
            if parts == [key]:
                self.shapes[key] = shape
                continue
            rows = shape[0] // len(parts)
            for number, part in enumerate(parts):
                self._experts[part] = (key, slice(number * rows, (number + 1) * rows))
                self.shapes[part] = (rows, *shape[1:])

    def read(self, name: str) -> torch.Tensor:
        """As `FolderWeights.read`."""
        if name not in self._experts:
            # As in an export: the values that training computed with.
            return self._stored.read(self._names[name]).to(self._trained_in).float()
        stack, rows = self._experts[name]
        # A stack can only be read whole, and its experts are asked for one after the other.
        if self._last_stack is None or self._last_stack[0] != stack:
            self._last_stack = (stack, self.read(stack))
        return self._last_stack[1][rows].clone()

"""The model that training started from, as a checkpoint records it: found from any directory, and known by content."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.fingerprint import settings_fingerprint, weights_fingerprint
from olmo_rl.nn.hub import model_commit, model_folder
from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.formats import Format

log = logging.getLogger(__name__)

FORMAT: Format[dict[str, Any]] = Format()
_NAME = "origin.json"


@dataclasses.dataclass(frozen=True)
class Origin:
    name: str
    """As `model.name`, but a folder's path is absolute."""
    commit: str | None
    settings: str
    """The fingerprint of its config and tokenizer, which an export copies."""
    weights: str | None
    """The fingerprint of its weights, if the checkpoint holds only adapters and so depends on them."""

    @classmethod
    def of(cls, model: ModelConfig) -> "Origin":
        """Call it as the model loads: by the time of a save, its name may stand for other files."""
        typed = Path(model.name).expanduser().resolve()
        is_folder = typed == model_folder(model.source, weights=False).resolve()
        return cls(
            name=str(typed) if is_folder else model.name,
            commit=model_commit(model.source),
            settings=settings_fingerprint(model.source),
            weights=None if model.lora is None else weights_fingerprint(model.source),
        )

    @classmethod
    def read(cls, checkpoint: Path) -> "Origin | None":
        """Release 0.1.0 recorded none."""
        file = checkpoint / _NAME
        if not file.is_file():
            return None
        record = read_json(file)
        return cls(**FORMAT.upgrade(file, record.pop("format", None), record))

    def write(self, checkpoint: Path) -> None:
        record = {"format": FORMAT.version, **dataclasses.asdict(self)}
        write_atomically(checkpoint / _NAME, json.dumps(record).encode())


def locate_base(checkpoint: Path, model: ModelConfig) -> ModelConfig:
    """`model`, as the run's user typed it, under the name that finds it from this directory."""
    origin = Origin.read(checkpoint)
    if origin is None:
        return model
    if os.path.isabs(origin.name) and not os.path.isdir(origin.name):
        if os.path.isdir(os.path.expanduser(model.name)):  # The whole project has moved.
            return model
        raise UsageError(
            f"{checkpoint} was trained from the model in {origin.name}, which is no longer there. "
            "Put it back, or name its new place with `olmo-rl export --base`."
        )
    return model.replace(name=origin.name, revision=origin.commit)


def check_base(checkpoint: Path, base: Origin) -> None:
    """Refuses to join a checkpoint's adapters to other weights than those that they were trained on."""
    recorded = Origin.read(checkpoint)
    if recorded is None:
        return
    if recorded.weights and base.weights and recorded.weights != base.weights:
        raise UsageError(
            f"The adapters in {checkpoint} were trained on other weights (fingerprint {recorded.weights}, from "
            f"{recorded.name}) than {base.name} holds now ({base.weights}). Give the model that they were trained on."
        )
    if recorded.settings != base.settings:
        log.warning("The config or tokenizer of %s differs from that which %s was trained with.", base.name, checkpoint)

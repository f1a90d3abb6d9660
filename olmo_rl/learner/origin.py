"""The model that training started from, as a checkpoint records it: found from any directory, and known by content."""

import logging
import os
from pathlib import Path

from olmo_rl.errors import UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.fingerprint import settings_fingerprint, weights_fingerprint
from olmo_rl.nn.hub import checkpoint_at, model_commit, model_folder
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.store.origin import Origin

log = logging.getLogger(__name__)


def origin_of(model: ModelConfig) -> Origin:
    """Call it as the model loads: by the time of a save, its name may stand for other files."""
    name, typed = model.name, Path(model.name).expanduser().resolve()
    folder = model_folder(model.source, weights=False)
    if typed == folder.resolve():
        name = str(typed)
    elif name.lower() not in ("tiny", *TINY_MODELS) and (checkpoint := checkpoint_at(name)):
        name = str(checkpoint)  # A run's last checkpoint may be another one later.
    return Origin(
        name=name,
        commit=model_commit(model.source),
        settings=settings_fingerprint(model.source),
        weights=None if model.lora is None else weights_fingerprint(model.source),
    )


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

"""From a checkpoint to a Hugging Face folder."""

from pathlib import Path
from typing import Any

from olmo_rl.data.templates import load_template
from olmo_rl.errors import UsageError
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.learner.origin import locate_base
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.export import save_hf_folder
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.run.codec import decode
from olmo_rl.store.files import read_json
from olmo_rl.store.folder import RunFolder, find_checkpoint
from olmo_rl.store.model_record import has_model_record, read_model_record, recorded_precision
from olmo_rl.store.prompting import PROMPTING_KEYS, read_prompting


def export_run(run_or_checkpoint: Path, out: Path, merge: bool = False, base: str | None = None) -> Path:
    """Exports a `step{N}` folder, or a run's latest one, and returns which it was.

    `base` is where the model that training started from is now, if it has moved.
    """
    checkpoint = find_checkpoint(run_or_checkpoint)
    if checkpoint is None:
        raise UsageError(f"{run_or_checkpoint} is neither a checkpoint nor a run folder that holds one.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Remove it, or choose another place.")
    if not has_model_record(checkpoint) and (checkpoint / "config.json").is_file():
        name = str(checkpoint.resolve())  # OLMo-core's own training wrote it.
        save_hf_folder(FolderWeights(model_folder(name)), load_hf_config(name), name, out)
        return checkpoint
    model = checkpoint_model(checkpoint, base)
    trained_in = compute_dtype("bfloat16" if recorded_precision(checkpoint) == "bfloat16" else "float32")
    export_checkpoint(
        model, checkpoint, out, merge=merge, trained_in=trained_in, prompting=checkpoint_prompting(checkpoint)
    )
    return checkpoint


def checkpoint_model(checkpoint: Path, base: str | None = None) -> ModelConfig:
    """The model that a checkpoint was trained from, named so that it is found from this directory."""
    model = decode(read_model_record(checkpoint), ModelConfig, "model")
    if base is not None:
        return model.replace(name=base, revision=None)
    return locate_base(checkpoint, model)


def checkpoint_prompting(checkpoint: Path) -> dict[str, Any] | None:
    """How a checkpoint's model was prompted, as settings of `PromptDatasetConfig`. A reward model has none."""
    recorded = read_prompting(checkpoint)
    run_config = RunFolder(checkpoint.parent).config
    if recorded is not None or not run_config.is_file():
        return recorded
    # Release 0.1.0 kept it only in the run's config.
    dataset = read_json(run_config).get("dataset") or {}
    if "max_prompt_tokens" not in dataset:
        return None
    prompting = {key: dataset[key] for key in PROMPTING_KEYS if key in dataset}
    return prompting | {"chat_template": load_template(dataset.get("chat_template"))}

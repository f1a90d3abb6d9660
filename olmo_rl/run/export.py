"""From a checkpoint to a Hugging Face folder."""

from pathlib import Path

from olmo_rl.errors import UsageError
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.run.codec import decode
from olmo_rl.store.folder import find_checkpoint
from olmo_rl.store.model_record import read_model_record, recorded_precision


def export_run(run_or_checkpoint: Path, out: Path, merge: bool = False) -> Path:
    """Exports a `step{N}` folder, or a run's latest one, and returns which it was."""
    if (checkpoint := find_checkpoint(run_or_checkpoint)) is None:
        raise UsageError(f"{run_or_checkpoint} is neither a checkpoint nor a run folder that holds one.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Remove it, or choose another place.")
    model = decode(read_model_record(checkpoint), ModelConfig, "model")
    trained_in = compute_dtype("bfloat16" if recorded_precision(checkpoint) == "bfloat16" else "float32")
    export_checkpoint(model, checkpoint, out, merge=merge, trained_in=trained_in)
    return checkpoint

"""A model by any of its kinds of name: on the hub, a folder, a run or a checkpoint."""

from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.folder import weight_files
from olmo_rl.nn.hub import model_folder
from olmo_rl.run.export import checkpoint_model, checkpoint_prompting, export_run
from olmo_rl.store.folder import RunFolder, find_checkpoint
from olmo_rl.store.model_record import has_model_record
from olmo_rl.store.prompting import read_prompting


class NamedModel:
    """`base` has its config and tokenizer, and `prompting` the `PromptDatasetConfig` settings of its training."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser().resolve()
        found = find_checkpoint(path)
        # One of OLMo-core's own training is read in place, like a model folder.
        self._checkpoint = found if found and has_model_record(found) else None
        self.base, self.identity = name, name
        self.prompting: dict[str, Any] = {}
        if self._checkpoint:
            path, self.base = self._checkpoint, checkpoint_model(self._checkpoint).source
            self.prompting = checkpoint_prompting(self._checkpoint) or {}
        elif found is None and RunFolder(path).metrics.is_file():
            raise UsageError(f"The run {name} has no checkpoint yet.")
        else:
            self.prompting = read_prompting(model_folder(name, weights=False)) or {}
        if path.is_dir():
            # New weights in the same place are another model, whose evaluation must not be taken from the old one's.
            files = list((path / "model_and_optim").iterdir()) if self._checkpoint else weight_files(model_folder(name))
            self.identity = f"{path} (written at {max(file.stat().st_mtime for file in files):.3f})"

    def write(self, scratch: Path) -> Path:
        """A Hugging Face folder with the weights, which may be under `scratch`."""
        if self._checkpoint is None:
            return model_folder(self.base)
        export_run(self._checkpoint, scratch / "model", merge=True)
        return scratch / "model"

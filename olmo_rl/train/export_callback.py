"""Hugging Face models, written while the run goes on."""

from dataclasses import dataclass

from olmo_core.train.callbacks import Callback

from olmo_rl.errors import UsageError
from olmo_rl.store.folder import RunFolder
from olmo_rl.train.base_module import LearnerTrainModule


@dataclass
class ExportCallback(Callback):
    """Writes `hf/step{N}` in the save folder. Adapters are merged.

    config.trainer.callbacks["export"] = ExportCallback(every=100)
    """

    every: int | None = None
    """Steps between exports."""
    at_end: bool = True
    """Also export when the run ends, unless it was interrupted or failed."""

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 0:  # Other tools take -1 for never. Here it would be every step.
            raise UsageError(f"ExportCallback's `every` must be a number of steps, or null for none, not {self.every}.")

    def pre_train(self) -> None:
        self._export_if_due()  # The run may have died between this step's checkpoint and its export.

    def post_step(self) -> None:
        self._export_if_due()

    def post_train(self) -> None:
        if self.at_end and self.step and self._module.is_finished():
            self._export()

    def _export_if_due(self) -> None:
        if self.every and self.step and self.step % self.every == 0:
            self._export()

    def _export(self) -> None:
        module, out = self._module, RunFolder(self.trainer.save_folder).exported(self.step)
        module.watchdog.mark("exporting a model")
        if not module.control.broadcast(out.exists()):
            module.export(out)

    @property
    def _module(self) -> LearnerTrainModule:
        assert isinstance(self.trainer.train_module, LearnerTrainModule)
        return self.trainer.train_module

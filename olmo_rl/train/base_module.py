"""What every train module here does: a `Learner` inside the stock Trainer, with bookkeeping that cannot hang."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.checkpoint import get_checkpoint_metadata, load_state_dict
from olmo_core.optim import AdamWConfig, OptimConfig, Scheduler
from olmo_core.train import Trainer
from olmo_core.train.train_module import EvalBatchSpec, TrainModule

from olmo_rl import metric_names
from olmo_rl.distributed.control import ControlGroup
from olmo_rl.distributed.watchdog import Watchdog
from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.core import Learner, StepResult
from olmo_rl.learner.export import check_saved_shapes
from olmo_rl.learner.gpu_usage import take_gpu_metrics
from olmo_rl.learner.origin import check_base
from olmo_rl.store.model_record import warn_of_another_precision
from olmo_rl.train.hf_converter import adapt_converter
from olmo_rl.train.lifecycle.bookkeeping import BookkeepingCallback
from olmo_rl.train.lifecycle.keepalive import KeepaliveCallback
from olmo_rl.train.lifecycle.run_folder import RunFolderCallback
from olmo_rl.train.lifecycle.saving import HostCopy, write_tensors
from olmo_rl.train.lifecycle.supervisor import Supervisor
from olmo_rl.train.lifecycle.trainer_options import set_trainer_options
from olmo_rl.train.stock_callbacks import adapt_callbacks

log = logging.getLogger(__name__)


@dataclass
class LearnerTrainModuleConfig(LearnerConfig):
    optim: OptimConfig = field(default_factory=lambda: AdamWConfig(lr=1e-6, weight_decay=0.0))
    """An OLMo-core optimizer. Adam and AdamW run fused unless `fused` or `foreach` is set."""
    max_grad_norm: float | None = 1.0
    """Gradients are scaled down to this norm."""
    scheduler: Scheduler | None = None
    """An OLMo-core learning-rate schedule. With none, the rate is constant."""
    watchdog_seconds: float = 1800.0
    """The run ends, with every rank's stacks, when one phase takes longer. Waiting for engines does not count."""

    def validate(self) -> None:
        super().validate()
        if self.watchdog_seconds <= 0:
            raise UsageError("train_module.watchdog_seconds must be above 0.")


class LearnerTrainModule(TrainModule):
    """A subclass supplies `train_batch` and `optim_step`."""

    def __init__(self, learner: Learner, config: LearnerTrainModuleConfig) -> None:
        super().__init__()
        self.learner = learner
        self.model_config = learner.model_config
        self.control = ControlGroup()
        self.watchdog = Watchdog(self.control, config.watchdog_seconds)
        self.supervisor = Supervisor(self.control, self.watchdog)
        self._run_folder = RunFolderCallback(self.supervisor)
        self._scheduler = config.scheduler
        self._attached: Trainer | None = None

    @property
    def dp_process_group(self) -> dist.ProcessGroup | None:
        return self.learner.dp_process_group

    def on_attach(self) -> None:
        self._attached = self.trainer
        set_trainer_options(self.trainer, self.control)
        adapt_callbacks(self.trainer, lambda callback: adapt_converter(callback, self.learner, self.is_finished))
        dataset = getattr(self.trainer.data_loader, "dataset", None)
        self.learner.prompting = getattr(dataset, "prompting", self.learner.prompting)
        self.trainer.add_callback("olmo_rl_keepalive", KeepaliveCallback())
        self.trainer.add_callback("olmo_rl_bookkeeping", BookkeepingCallback(self.control, self.watchdog))
        self.trainer.add_callback("olmo_rl_run_folder", self._run_folder)
        self.trainer.add_callback("olmo_rl_supervisor", self.supervisor)
        patched: Any = self.trainer
        patched.fit = functools.partial(self._fit_and_close, self.trainer.fit)
        if self.learner.ranks.on_gpu:
            # No engine has started yet, and no hour of sampling is lost if this fails.
            self.learner.try_largest_pack(self.longest_sequence())
            torch.cuda.empty_cache()  # An engine may be about to share this GPU.
            peak = take_gpu_metrics(self.learner.ranks, 1.0).get(metric_names.GPU_PEAK_GIB, 0)
            log.info(f"The largest pack fits: it peaks at {peak:.1f} GiB.")

    def is_finished(self) -> bool:
        """Whether the run has ended, and was neither interrupted nor failed. All ranks call it."""
        return self.control.broadcast(self.supervisor.ending.is_success)

    def longest_sequence(self) -> int:
        """In tokens, if the data loader says."""
        return getattr(self.trainer.data_loader, "max_length", 0)

    def _fit_and_close(self, fit: Callable[[], None]) -> None:
        """The Trainer closes no callback after an error in loading a checkpoint, or in the final save."""
        try:
            fit()
        except BaseException as error:
            if not self.supervisor.is_closed:
                own = [callback for name, callback in self.trainer.callbacks.items() if name.startswith("olmo_rl_")]
                for callback in own:
                    callback.on_error(error)
                for callback in own:
                    callback.close()
            raise

    def pre_train(self) -> None:
        self._run_folder.adopt_checkpoints()

    def record_metrics(self, metrics: dict[str, float]) -> None:
        """For values that are already those of the whole batch. Does nothing without a Trainer."""
        if self._attached is not None:
            for name, value in metrics.items():
                self.record_metric(name, value)

    def update(self) -> StepResult:
        """One optimizer step at the scheduled rate."""
        self.watchdog.mark("updating weights")
        if self._scheduler is not None and self._attached is not None:
            for group in self.learner.optim.param_groups:
                self._scheduler.set_lr(group, self._attached)
        result = self.learner.optim_step()
        if result.skipped and self.control.rank == 0:
            culprits = ", ".join(result.culprits) or "none could be singled out"
            log.warning(f"Skipped an update: its loss or gradient is not finite. Samples responsible: {culprits}.")
        if self._attached is not None:
            self.supervisor.count_update(result.skipped)
        return result

    def update_metrics(self, result: StepResult) -> dict[str, float]:
        """The optimizer's metrics, for a step of one update."""
        return {
            metric_names.GRAD_NORM: 0.0 if result.skipped else result.grad_norm,
            metric_names.SKIPPED_UPDATES: int(result.skipped),
            metric_names.LEARNING_RATE: float(self.learner.optim.param_groups[0]["lr"]),
        }

    def export(self, out: Path) -> None:
        """Writes the current weights as a Hugging Face folder. All ranks call it."""
        self.learner.export(out, merge=True)

    def zero_grads(self) -> None:
        self.learner.zero_grads()

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        return self.learner.state_dict(optim=optim is not False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.learner.load_state_dict(state_dict)

    def save_state_dict_direct(
        self,
        folder: Path,
        *,
        process_group: Any = None,
        thread_count: int | None = None,
        host_copy: HostCopy | None = None,
        **_: Any,
    ) -> None:
        """The checkpointer's hook. `folder` lies in the unfinished checkpoint, which appears whole or not at all.

        In a background save the tensors go to `host_copy`, from which the checkpointer writes them.
        """
        self.watchdog.mark("saving a checkpoint")
        if self.control.rank == 0:
            self.learner.write_records(Path(folder).parent)
        state = self.learner.state_to_save(self.state_dict())
        if host_copy is None:
            write_tensors(Path(folder), state, self.control, process_group, thread_count)
        else:
            host_copy.take(state)

    def load_state_dict_direct(
        self, folder: str, *, process_group: Any, thread_count: int | None, load_optim_state: bool | None, **_: Any
    ) -> None:
        state = self.state_dict(optim=load_optim_state)
        check_saved_shapes(Path(folder).parent, state["model"])
        check_base(Path(folder).parent, self.learner.origin)
        self._keep_to_what_is_saved(state, folder)
        load_state_dict(folder, state, process_group=process_group, thread_count=thread_count)
        self.load_state_dict(state)
        if self.model_config.lora is None and self.control.rank == 0:
            warn_of_another_precision(Path(folder).parent, self.precision, "train_module.precision")

    def _keep_to_what_is_saved(self, state: dict[str, Any], folder: str) -> None:
        """A run that starts from another's checkpoint may have a reference or an optimizer that the other had not."""
        saved = get_checkpoint_metadata(folder).state_dict_metadata
        if not any(key.startswith("reference.") for key in saved):
            state.pop("reference", None)
        for name, tensors in state.get("optim", {}).get("state", {}).items():
            if any(f"optim.state.{name}.{key}" not in saved for key in tensors):
                raise UsageError(
                    f"{Path(folder).parent} holds no state for this optimizer. Set train_module.optim.type as it "
                    "was there, or start from the weights alone, without trainer.load_optim_state."
                )

    @property
    def precision(self) -> str:
        """That which the learner computes in, by name."""
        return str(self.learner.policy.dtype).removeprefix("torch.")

    @property
    def eval_batch_spec(self) -> EvalBatchSpec:
        raise UsageError("OLMo-core's evaluator callbacks do not work with this train module. Use olmo_rl's own.")

    def eval_batch(self, batch: dict[str, Any], labels: Any = None) -> Any:
        return self.eval_batch_spec

    def num_flops_per_token(self, seq_len: int) -> int | None:  # type: ignore[override]
        return None

    def global_num_flops_in_batch(self, batch: dict[str, Any]) -> int | None:
        return None

"""The options of the stock Trainer that attaching a train module checks or changes, each with its reason."""

import logging
from pathlib import Path

from olmo_core.io import is_url
from olmo_core.train import Duration, DurationUnit, Trainer, TrainerConfig
from olmo_core.train.callbacks import (
    CheckpointerCallback,
    GarbageCollectorCallback,
    GPUMemoryMonitorCallback,
    WandBCallback,
)

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import UsageError
from olmo_rl.store.folder import RunFolder, find_checkpoint
from olmo_rl.store.integrity import require_whole
from olmo_rl.train.lifecycle.saving import AwaitSaveCallback, BackgroundCheckpointer

log = logging.getLogger(__name__)


def checkpoint_to_load(trainer: Trainer | TrainerConfig, control: ControlGroup) -> Path | None:
    """The save folder's last checkpoint, or else that of `load_path`. It must be whole. All ranks call it."""
    folder = RunFolder(trainer.save_folder)
    steps = control.broadcast(folder.checkpoint_steps())
    if steps:
        checkpoint = folder.checkpoint(steps[-1])
    elif trainer.load_path is not None:
        checkpoint = _check_load_path(trainer)
    else:
        return None
    require_whole(checkpoint, control)
    return checkpoint


def _check_load_path(trainer: Trainer | TrainerConfig) -> Path:
    """In each of these cases the Trainer would go on from the base model, or from step 0, and say next to nothing."""
    checkpoint = find_checkpoint(Path(str(trainer.load_path)).expanduser())
    if checkpoint is None:
        raise UsageError(
            f"trainer.load_path is {trainer.load_path}, which is no checkpoint and holds none. "
            "To start from a Hugging Face folder, give it as --model."
        )
    if trainer.no_checkpoints or trainer.load_strategy == "never":
        raise UsageError(
            "trainer.load_path is not loaded with trainer.no_checkpoints or trainer.load_strategy=never. Remove one."
        )
    if trainer.load_trainer_state:
        raise UsageError(
            "trainer.load_path starts a new run at step 0, so trainer.load_trainer_state cannot be true. To go on "
            f"from that step and place in the data, run: olmo-rl branch {checkpoint} --save-folder NEW"
        )
    return checkpoint


def set_trainer_options(trainer: Trainer, control: ControlGroup) -> None:
    if is_url(trainer.save_folder):
        raise UsageError(
            f"trainer.save_folder is a URL ({trainer.save_folder}), which takes `start_run` or `olmo-rl train`. "
            "With a Trainer of your own, use a folder that all ranks share."
        )
    checkpoint = checkpoint_to_load(trainer, control)
    resumes = bool(RunFolder(trainer.save_folder).checkpoint_steps())
    if trainer.load_path is not None:
        trainer.load_trainer_state = False
        trainer.load_optim_state = bool(trainer.load_optim_state)
        if checkpoint is not None and not resumes:
            # The Trainer takes this folder for a checkpoint even where a Learner saved it, with no Trainer's state.
            trainer.load_path = str(checkpoint / "model_and_optim")

    for callback in trainer.callbacks.values():
        if isinstance(callback, CheckpointerCallback):
            _set(callback, "save_async", bool(callback.save_async), "it keeps a copy of the state in host memory")
            if callback.save_async:
                trainer.checkpointer = BackgroundCheckpointer(trainer.checkpointer, control)
            at_start = bool(callback.pre_train_checkpoint) and not resumes
            _set(callback, "pre_train_checkpoint", at_start, "those weights are saved already")
        elif isinstance(callback, GarbageCollectorCallback):
            _overrule(callback, "enabled", False, "it turns off the collector that frees finished rollouts")
        elif isinstance(callback, GPUMemoryMonitorCallback) and trainer.device.type != "cuda":
            raise UsageError("GPUMemoryMonitorCallback needs a GPU. Remove it from trainer.callbacks.")
        elif isinstance(callback, WandBCallback) and callback.cancel_check_interval is None:
            _set(callback, "cancel_check_interval", 25, "each check is a request to W&B")
    if isinstance(trainer.checkpointer, BackgroundCheckpointer):
        trainer.add_callback("olmo_rl_await_save", AwaitSaveCallback(trainer.checkpointer))
    _set(trainer, "async_bookkeeping", False, "collectives on a second thread fall out of step")
    _overrule(trainer, "cancel_check_interval", 1, "a preempted job has seconds to save")
    _overrule(trainer, "metrics_collect_interval", 1, "a step's metrics belong in its checkpoint's past")
    for key in ("max_duration", "hard_stop"):
        if (duration := getattr(trainer, key)) is not None:
            _set(trainer, key, _in_steps(trainer, duration, key), "the loader may never end an epoch")


def _set(owner: object, name: str, value: object, reason: str, level: int = logging.INFO) -> None:
    before = getattr(owner, name)
    if before != value:
        log.log(level, f"Set {type(owner).__name__}.{name} from {before} to {value}: {reason}.")
        setattr(owner, name, value)


def _overrule(owner: object, name: str, value: object, reason: str) -> None:
    """These decide when work is done, never its result, and ordinary OLMo-core scripts set them: so no refusal."""
    default = getattr(TrainerConfig if isinstance(owner, Trainer) else type(owner), name)
    _set(owner, name, value, reason, logging.INFO if getattr(owner, name) == default else logging.WARNING)


def _in_steps(trainer: Trainer, duration: Duration, key: str) -> Duration:
    if duration.unit == DurationUnit.epochs and trainer.data_loader.total_batches is not None:
        return Duration.steps(duration.value * trainer.data_loader.total_batches)
    if duration.unit != DurationUnit.steps:
        raise UsageError(f"trainer.{key} must be in steps or epochs: batches have no fixed number of tokens.")
    return duration

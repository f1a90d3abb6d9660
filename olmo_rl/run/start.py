"""Running a config in its folder, from the start or from the last checkpoint."""

import contextlib
import logging
from collections.abc import Callable, Mapping

from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback

from olmo_rl.distributed.driver import check_assigned_gpus
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.idle_settings import warn_of_idle_settings
from olmo_rl.run.loading_watch import watching_the_start
from olmo_rl.run.logs import COMMAND_BEGINS, logging_to
from olmo_rl.run.process import tune_cpu
from olmo_rl.run.takeover import Takeover
from olmo_rl.run.uploading import UploadCallback, download, mirror_of
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.run_record import RunRecord
from olmo_rl.train.lifecycle.trainer_options import checkpoint_to_load

log = logging.getLogger(__name__)


def start_run(config: BaseRunConfig, callbacks: Mapping[str, Callback] | None = None) -> Trainer:
    """Trains, or resumes if the save folder holds a checkpoint. Under torchrun, every rank calls it.

    config = load_recipe("tiny")
    config.trainer.save_folder = "runs/mine"
    trainer = start_run(config)
    """
    config.validate()
    return train(config, callbacks or {})


def train(config: BaseRunConfig, callbacks: Mapping[str, Callback], recipe: BaseRunConfig | None = None) -> Trainer:
    """For a config that is validated. `recipe` is the built-in one that it was made from."""

    def build(pinned: BaseRunConfig) -> Trainer:
        warn_of_idle_settings(config, recipe)  # Only now is the log open, from which the report takes its warnings.
        return pinned.build()

    return fit(config, build, callbacks)


def fit(
    config: BaseRunConfig,
    build: Callable[..., Trainer],
    callbacks: Mapping[str, Callback],
    inherited: RunRecord | None = None,
) -> Trainer:
    """For a config that is validated. `build` makes its Trainer."""
    check_assigned_gpus()
    mirror = mirror_of(config.trainer)
    if mirror is not None:
        config = config.replace(trainer=config.trainer.replace(save_folder=str(mirror.local)))
    folder = RunFolder(config.trainer.save_folder)
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(watching_the_start(config.train_module.watchdog_seconds))
        control = watch.control
        if control.rank == 0:
            stack.callback(folder.lock().release)
            if mirror is not None:
                download(mirror)
        control.gather(None)  # Until rank 0 has the lock, the folder may be another run's.
        stack.enter_context(logging_to(folder.log, control.rank))
        log.info(COMMAND_BEGINS)

        checkpoint_to_load(config.trainer, control)
        takeover = Takeover(config, control, inherited)
        pinned = takeover.check_and_pin()
        tune_cpu(takeover.threads)
        trainer = build(pinned)

        takeover.attach(trainer, pinned)
        trainer.add_callback("olmo_rl_loading_watch", watch)
        for name, callback in callbacks.items():
            trainer.add_callback(name, callback)
        uploads = None
        if mirror is not None and control.rank == 0:
            uploads = UploadCallback(mirror)
            trainer.add_callback("olmo_rl_upload", uploads)
        trainer.fit()
        if uploads is not None and uploads.failure is not None:
            raise uploads.failure
    return trainer

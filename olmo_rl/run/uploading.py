"""A run whose save folder is a URL: fetched before it starts, and uploaded after each checkpoint."""

import contextlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.train import TrainerConfig
from olmo_core.train.callbacks import Callback

from olmo_rl.errors import RunError, UsageError
from olmo_rl.notices import NOTICE
from olmo_rl.store.mirror import Mirror, is_url

log = logging.getLogger(__name__)


def mirror_of(trainer: TrainerConfig) -> Mirror | None:
    if not is_url(trainer.save_folder):
        return None
    on_several_machines = os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    if on_several_machines and trainer.work_dir is None:
        raise UsageError(
            f"The learners write the working copy of {trainer.save_folder} together. On several machines, set "
            "trainer.work_dir to a folder that they share; it need not outlast the job."
        )
    return Mirror(trainer.save_folder, trainer.work_dir)


def download(mirror: Mirror) -> None:
    log.log(NOTICE, f"The run works in {mirror.local}, and uploads to {mirror.url} after each checkpoint.")
    with explaining_cloud_errors(mirror.url):
        mirror.download()


@contextlib.contextmanager
def explaining_cloud_errors(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each cloud's client has errors of its own.
        raise UsageError(
            f"Cannot use the save folder {url}: {error}. Check the bucket's name and your credentials."
        ) from error


@dataclass
class UploadCallback(Callback):
    """Runs on rank 0. Uploads go on beside training, one after the other, and only the last is waited for."""

    priority: ClassVar[int] = -150  # Closes after the ending is stored, and before the other ranks may exit.

    mirror: Mirror
    failure: RunError | None = None
    """Of the last upload. It is raised later, since the other callbacks must still close."""

    def post_attach(self) -> None:
        self._uploader = ThreadPoolExecutor(1, "upload")

    def post_checkpoint_saved(self, path: Any) -> None:
        self._uploader.submit(self._upload_or_warn)

    def _upload_or_warn(self) -> None:
        try:
            self.mirror.upload()
        except Exception as error:
            log.warning(f"An upload to {self.mirror.url} failed, and is tried again at the next checkpoint: {error}")

    def close(self) -> None:
        self._uploader.shutdown(cancel_futures=True)
        try:
            self.mirror.upload()
        except Exception as error:
            self.failure = RunError(
                f"Cannot upload to {self.mirror.url}: {error}. The whole run is in {self.mirror.local}: copy it there."
            )

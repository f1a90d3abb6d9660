"""Shows a run's progress and its W&B link on Beaker's page, as the experiment's description.

It reads the save folder from a thread outside the learners, so a slow Beaker cannot hold up a step.
"""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path

from olmo_rl.launch.node.manifest import Manifest
from olmo_rl.store.folder import RunFolder

UPDATE_SECONDS = 60.0
_LAST_UPDATE_SECONDS = 5.0
_TAIL_BYTES = 2**18


class Progress:
    """Does nothing in a job that has no BEAKER_TOKEN."""

    def __init__(self, manifest: Manifest, save_folder: Path) -> None:
        self._manifest, self._folder = manifest, RunFolder(save_folder)
        self._workload = os.environ.get("BEAKER_WORKLOAD_ID") or os.environ.get("BEAKER_EXPERIMENT_ID")
        self._ending: str | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_updating, daemon=True)
        if self._workload and os.environ.get("BEAKER_TOKEN"):
            self._thread.start()

    def close(self, ending: str) -> None:
        """Shows how the job ended."""
        self._ending = ending
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_UPDATE_SECONDS)

    def _keep_updating(self) -> None:
        shown, has_warned = None, False
        while True:
            ending = self._ending
            description = self._description(ending)
            try:
                if description != shown:
                    self._show(description)
                    shown = description
            except Exception as error:
                if not has_warned:
                    print(f"warning: Beaker's page does not show the run's progress: {error}", file=sys.stderr)
                has_warned = True
            if ending is not None:
                return
            self._wake.wait(UPDATE_SECONDS)

    def _show(self, description: str) -> None:
        from beaker import Beaker

        with Beaker.from_env(check_for_upgrades=False) as beaker:
            beaker.workload.update(beaker.workload.get(self._workload), description=description)

    def _description(self, ending: str | None) -> str:
        progress = f"step {self._last_step():,}"
        if self._manifest.steps is not None:
            progress += f" of {self._manifest.steps:,}"
        words = [f"[{ending}, {progress}]" if ending else f"[{progress}]", self._manifest.description]
        with contextlib.suppress(OSError):
            words.append(self._folder.wandb_link.read_text().strip())
        return " ".join(words)

    def _last_step(self) -> int:
        with contextlib.suppress(OSError), self._folder.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            for line in reversed(file.readlines()):
                with contextlib.suppress(ValueError, KeyError, TypeError):  # The run may be writing this line.
                    return json.loads(line)["step"]
        return 0

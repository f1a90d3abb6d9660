"""What OLMo-core's own `WandBCallback` lacks: the run's config, sample completions, and one W&B run across resumes."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import Callback, WandBCallback

from olmo_rl.errors import UsageError, require_extra
from olmo_rl.store.ending import Outcome
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.run_record import read_run_record
from olmo_rl.train.base_module import LearnerTrainModule

_KEY = "WANDB_API_KEY"
_STEP = "training_step"
_SAMPLE_EVERY, _SAMPLE_GROUPS = 10, 2
_COLUMNS = ["step", "dataset", "prompt", "ground_truth", "completion", "reward", "truncated"]


def check_wandb(callbacks: Mapping[str, Callback]) -> None:
    """Apart from `validate`, since a laptop that only submits the run needs neither the package nor a key."""
    if _enabled(callbacks) is None:
        return
    require_extra("wandb", "wandb", "Logging to Weights & Biases")
    if not os.environ.get(_KEY) and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        raise UsageError(
            f"Logging to Weights & Biases needs your key in the environment variable {_KEY}. "
            "Set it, or set WANDB_MODE=offline to log to the run folder only."
        )


def _enabled(callbacks: Mapping[str, Callback]) -> WandBCallback | None:
    return next((c for c in callbacks.values() if isinstance(c, WandBCallback) and c.enabled), None)


@dataclass
class WandBRunCallback(Callback):
    """Goes beside a `WandBCallback`, and does nothing unless that is enabled.

    trainer.add_callback("wandb_run", WandBRunCallback(config={"lr": 1e-6}))
    """

    priority: ClassVar[int] = WandBCallback.priority + 1

    config: dict[str, Any] | None = None
    """The run's config, as plain data."""

    def post_attach(self) -> None:
        self._id: str | None = None
        self._stock: WandBCallback | None = None
        self._added_variables: list[str] = []
        self._is_set_up = False

    def state_dict(self) -> dict[str, Any]:
        """A run that has no checkpoint starts again from step 0, and so as a new W&B run."""
        return {"id": self._id, "branched_from": self._branched_from()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A branch begins with a copy of another run's checkpoint, and must not log to that one's W&B run.
        is_own = state_dict.get("branched_from") == self._branched_from()
        self._id = state_dict.get("id") if is_own else None

    def _branched_from(self) -> str | None:
        return read_run_record(RunFolder(self.trainer.save_folder)).branched_from

    def pre_train(self) -> None:
        if get_rank() != 0 or (stock := _enabled(self.trainer.callbacks)) is None:
            return
        check_wandb(self.trainer.callbacks)
        self._stock, self._id = stock, os.environ.get("WANDB_RUN_ID") or self._id or uuid.uuid4().hex[:12]
        stock.name = stock.name or Path(self.trainer.save_folder).resolve().name
        stock.config = (self.config or {}) | (stock.config or {})
        # The stock callback passes no more than its fields to `wandb.init`, and wants a key even offline.
        variables = {"WANDB_RUN_ID": self._id, "WANDB_RESUME": "allow", "WANDB_QUIET": "true", _KEY: ""}
        if os.isatty(2):
            variables["WANDB_CONSOLE"] = "off"  # It would upload every redraw of the live view.
        self._added_variables = [name for name in variables if name not in os.environ]
        os.environ.update({name: variables[name] for name in self._added_variables})
        stock.log_metrics = self._log  # type: ignore[method-assign]
        if not hasattr(stock.wandb.Run, "get_url"):  # OLMo-core's `BeakerCallback` still calls it.
            stock.wandb.Run.get_url = lambda run: run.url

    def _log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Against a step of our own. W&B drops what has a step below its last, as a resumed run's first ones may."""
        if (stock := self._stock) is None:
            return
        if not self._is_set_up:  # The stock callback starts the W&B run only after our `pre_train`.
            self._is_set_up = True
            stock.run.define_metric("*", step_metric=_STEP)
            if not (stock.run.offline or stock.run.disabled):
                write_atomically(RunFolder(self.trainer.save_folder).wandb_link, f"{stock.run.url}\n".encode())
        stock.run.log({**metrics, _STEP: step})

    def post_train_batch(self) -> None:
        if (stock := self._stock) is None:
            return
        if stock.run.offline or stock.run.disabled:
            stock.cancel_tags = None  # Looking for them is a request to W&B, in any mode.
        rollouts = getattr(self.trainer.data_loader, "rollouts", None)
        if rollouts is not None and (self.step % _SAMPLE_EVERY == 0 or self.step in (1, self.trainer.max_steps)):
            rows = [
                [
                    self.step,
                    group.prompt.source,
                    "\n".join(f"{message['role']}: {message['content']}" for message in group.prompt.messages),
                    str(group.prompt.ground_truth),
                    episode.text,
                    episode.reward,
                    episode.completion.truncated,
                ]
                for group in rollouts.trained[:_SAMPLE_GROUPS]
                for episode in group.episodes
            ]
            self._log(self.step, {"sample_completions": stock.wandb.Table(_COLUMNS, rows)})

    def on_error(self, exc: BaseException) -> None:
        self._finish(exit_code=1)

    def close(self) -> None:
        module = self.trainer.train_module
        has_failed = isinstance(module, LearnerTrainModule) and module.supervisor.ending.outcome == Outcome.FAILED
        self._finish(exit_code=int(has_failed))

    def _finish(self, exit_code: int) -> None:
        """Ahead of the stock callback, which passes an argument that wandb no longer takes."""
        stock, self._stock = self._stock, None
        if stock is not None:
            stock.wandb.finish(exit_code)
            stock.wandb.teardown()  # Or a later run in this process would keep this one's variables.
            for name in self._added_variables:
                os.environ.pop(name, None)

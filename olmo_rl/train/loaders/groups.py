"""What the live and the replaying data loader share: batches of groups, and their record in the run folder."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.train.callbacks import Callback

from olmo_rl import metric_names
from olmo_rl.store.files import explaining_write_errors
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, write_groups
from olmo_rl.store.witness import WitnessRecord, write_witness_record
from olmo_rl.train.base_module import LearnerTrainModule
from olmo_rl.train.batch_metrics import batch_metrics


class GroupLoader(DataLoaderBase):
    """One endless epoch, of batches whose groups only rank 0 holds. All ranks call each method together."""

    def __init__(self, episodes_per_step: int, dp_process_group: dist.ProcessGroup | None) -> None:
        super().__init__(
            work_dir=".",
            global_batch_size=episodes_per_step,
            dp_world_size=get_world_size(dp_process_group),
            dp_rank=get_rank(dp_process_group),
        )
        self.rollouts: StepRollouts | None = None
        """On rank 0, all about the latest batch."""

    def attach(self, module: LearnerTrainModule) -> None:
        self.module = module
        self.folder = RunFolder(module.trainer.save_folder)

    @abstractmethod
    def next_rollouts(self) -> StepRollouts | None:
        """The next step's rollouts, on rank 0. If there are none, the supervisor has an early ending."""

    def earlier_witness(self) -> Path:
        """The record of a step that the next ones are meant to be like, if it exists: on a resume, the last one."""
        return self.folder.witness(self.module.trainer.global_step)

    def start(self) -> None:
        """Runs before the first step, with the weights loaded."""

    def step_done(self) -> None:
        """Runs after each step, before its checkpoint."""

    def save(self, checkpoint: Path) -> None:
        """Adds the loader's files to a checkpoint."""

    def finish(self) -> None:
        """Runs after the last step, before the final checkpoint."""

    def close(self) -> None:
        """Runs on every way out, so it makes no collective."""

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        if not hasattr(self, "module"):
            raise RuntimeError("This loader works inside a Trainer whose train module is a PolicyTrainModule.")
        supervisor = self.module.supervisor
        while supervisor.early_ending is None:
            self.rollouts = rollouts = self.next_rollouts()
            if supervisor.early_ending is not None:
                return
            # The train module sends each rank its own packs.
            summary = self.module.control.broadcast(rollouts and _summary(rollouts))
            yield summary | {"groups": rollouts.trained if rollouts else ()}

    def reset(self) -> None:
        """The Trainer calls this when the batches end, and would start another epoch."""
        super().reset()
        if (ending := self.module.supervisor.early_ending) is not None:
            self.module.trainer.cancel_run(ending.reason, no_sync=True)

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        """The order of prompts is the ledger's affair."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing is kept in the Trainer's pickled state."""

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # The Trainer then skips its dry run: real packs differ in shape from any mock.

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return batch["tokens"]


def _summary(rollouts: StepRollouts) -> dict[str, Any]:
    """What every rank knows of a batch."""
    tokens = 0
    for group in rollouts.trained:
        for episode in group.episodes:
            tokens += len(group.prompt.tokens) + len(episode.completion.tokens)
            tokens += sum(len(turn.added) for turn in episode.turns)
    return {"temperature": rollouts.temperature, "max_tokens": rollouts.max_tokens, "tokens": tokens}


@dataclass
class GroupLoaderCallback(Callback):
    """Drives a `GroupLoader` through the run, and writes each step's rollouts and witness record."""

    priority: ClassVar[int] = 50  # Ahead of the checkpointer: a checkpoint implies the records of its steps.

    loader: GroupLoader
    module: LearnerTrainModule
    take_witness_record: Callable[[], WitnessRecord]

    def post_attach(self) -> None:
        self._scribe = ThreadPoolExecutor(1, "olmo-rl-rollouts")
        self._drafting: Future[dict[str, float]] | None = None

    def pre_train(self) -> None:
        self.loader.start()

    def pre_load_batch(self) -> None:
        self._step_started = time.perf_counter()

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.module.record_metrics({metric_names.TIME_WAITING: time.perf_counter() - self._step_started})
        if (rollouts := self.loader.rollouts) is not None:
            # A large batch takes seconds to write, so that happens while it is trained on.
            self._drafting = self._scribe.submit(self._write_draft, rollouts)

    @property
    def _draft(self) -> Path:
        """The rollouts get their own name only when their step is done."""
        return self.loader.folder.rollouts_draft

    def _write_draft(self, rollouts: StepRollouts) -> dict[str, float]:
        write_groups(self._draft, rollouts)
        return batch_metrics(rollouts)

    def post_train_batch(self) -> None:
        self.loader.step_done()
        self.module.watchdog.mark("recording a step")
        witness_record = self.take_witness_record()
        if self._drafting is not None:
            metrics = self._drafting.result()
            write_witness_record(self.loader.folder.witness(self.step), witness_record)
            with explaining_write_errors(path := self.loader.folder.rollouts(self.step)):
                self._draft.replace(path)
            self._drafting = None
            self.module.record_metrics(metrics | {metric_names.TIME_TOTAL: time.perf_counter() - self._step_started})

    def pre_log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if metric_names.SAVE_DURATION in metrics:
            metrics[metric_names.TIME_SAVING] = metrics[metric_names.SAVE_DURATION]
        if metric_names.GENERATED_TOKENS in metrics:
            metrics[metric_names.TOKENS_PER_SECOND] = (
                metrics[metric_names.GENERATED_TOKENS] / metrics[metric_names.TIME_TOTAL]
            )

    def post_train(self) -> None:
        self.loader.finish()

    def close(self) -> None:
        if self._drafting is not None:
            self._drafting.add_done_callback(lambda _: self._draft.unlink(missing_ok=True))  # Its step failed.
        self._scribe.shutdown(wait=False)
        self.loader.close()

"""The data loader that samples its batches: the Trainer's hooks, passed on to a `RolloutService` on rank 0."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from olmo_rl import metric_names
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.errors import RunError
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.rollout.service import RolloutService
from olmo_rl.store.ending import Outcome
from olmo_rl.store.folder import LEDGER_FILE
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.train import _upstream
from olmo_rl.train.loaders.groups import GroupLoader

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class RolloutDataLoaderConfig(RolloutConfig):
    """Takes the place of a data loader config: its batches are sampled from the policy as it trains.

    loader = RolloutDataLoaderConfig(max_tokens=256).build(dataset, dp_process_group=train_module.dp_process_group)
    """

    def build(
        self, dataset: PromptDataset, *, dp_process_group: dist.ProcessGroup | None = None
    ) -> "RolloutDataLoader":
        self.check(dataset)
        if self.top_p < 1:
            log.warning(
                f"data_loader.top_p is {self.top_p}: the engines' log-probs are among the kept tokens and the "
                "learner's over all, so their ratio is below 1 even on-policy. Set it to 1 for an unbiased loss."
            )
        return RolloutDataLoader(self, dataset, dp_process_group)


class RolloutDataLoader(GroupLoader):
    def __init__(
        self, config: RolloutConfig, dataset: PromptDataset, dp_process_group: dist.ProcessGroup | None
    ) -> None:
        super().__init__(config.prompts_per_step * config.samples_per_prompt, dp_process_group)
        self.config = config
        self.dataset = dataset
        self.max_length = dataset.max_prompt_tokens + config.max_tokens
        """The longest sequence that the engines must hold. An evaluation may raise it before the run starts."""
        self.compare_parts = False
        """Whether the filter looks at a reward's parts too. The train module knows if its advantages do."""
        self.service: RolloutService | None = None
        """On rank 0, once the run has started."""

    @property
    def total_batches(self) -> int:
        """The steps that one pass over the prompts would take if no group were filtered."""
        return max(1, len(self.dataset) // self.config.prompts_per_step)

    def run_on_service(self, phase: str, work: Callable[[RolloutService], T]) -> T | None:
        """All ranks call it, and rank 0 gets the result. If there is none, the supervisor knows why."""

        def on_rank_0() -> T:
            assert self.service is not None
            return work(self.service)

        return self.module.supervisor.run_on_rank_0(phase, on_rank_0, self._publish)

    def start(self) -> None:
        trainer, supervisor = self.module.trainer, self.module.supervisor
        if self.module.control.rank == 0:
            self.service = RolloutService(
                self.config,
                self.dataset,
                self.module.model_config,
                steps=trainer.max_steps,
                resume_from=self._ledger_of_this_step(),
                max_length=self.max_length,
                compare_parts=self.compare_parts,
                on_wait=supervisor.keep_in_touch,
            )
            self.service.engines.hurry_when(lambda: _upstream.cancel_reason(trainer) is not None)
        self.run_on_service("starting the engines", RolloutService.start)
        if supervisor.early_ending is None:
            self._publish()
        elif supervisor.early_ending.outcome == Outcome.FAILED:
            raise RunError(supervisor.early_ending.reason)  # Nothing was sampled, so there is nothing to save.

    def next_rollouts(self) -> StepRollouts | None:
        return self.run_on_service("waiting for a batch", RolloutService.next_batch)

    def step_done(self) -> None:
        started = time.perf_counter()
        self._publish()
        if self.service is not None:
            seconds = time.perf_counter() - started
            self.module.record_metrics(self.service.metrics | {metric_names.TIME_WEIGHT_SYNC: seconds})

    def save(self, checkpoint: Path) -> None:
        if self.service is not None:
            self.service.snapshot(checkpoint / LEDGER_FILE)

    def finish(self) -> None:
        self.module.watchdog.mark("stopping the engines")
        if self.service is not None:
            self.service.pause()
            # The checkpointer will not save this step twice, but tokens were drawn since it did.
            if (ledger := self._ledger_of_this_step()) is not None:
                self.service.snapshot(ledger)

    def close(self) -> None:
        service, self.service = self.service, None
        if service is not None:
            service.close()

    def _publish(self) -> None:
        self.module.watchdog.mark("sending weights")
        weights = self.module.learner.weights()
        if self.service is not None:
            self.service.publish(weights)
        else:
            for _ in weights.tensors():
                pass  # Gathering sharded weights takes every rank.

    def _ledger_of_this_step(self) -> Path | None:
        step = self.module.trainer.global_step
        if step in self.folder.checkpoint_steps():
            return self.folder.checkpoint(step) / LEDGER_FILE
        return None

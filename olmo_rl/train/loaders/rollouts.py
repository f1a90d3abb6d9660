"""The data loader that samples its batches. Rank 0 runs the coordinator; the other ranks follow its messages."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import torch.distributed as dist

from olmo_rl import metric_names
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.embedded.threads import release_cpu_threads
from olmo_rl.engines.protocol import Engine, Sampling
from olmo_rl.envs.protocol import Env
from olmo_rl.envs.single_turn import SingleTurnEnv
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.hub import model_folder, stop_tokens
from olmo_rl.rollout.background import BackgroundLoop
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.rollout.coordinator import Coordinator, Rules
from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.filtering import NothingToLearn
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.store.folder import LEDGER_FILE
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups, write_groups
from olmo_rl.store.settings import check_settings
from olmo_rl.train import _upstream
from olmo_rl.train.loaders.groups import GroupLoader

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


@dataclasses.dataclass
class RolloutDataLoaderConfig(RolloutConfig):
    """Takes the place of a data loader config: its batches are sampled from the policy as it trains."""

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
        self.coordinator: Coordinator | None = None
        """On rank 0, once the run has started."""
        self._tokens_generated = 0

    @property
    def total_batches(self) -> int:
        """The steps that one pass over the prompts would take if no group were filtered."""
        return max(1, len(self.dataset) // self.config.prompts_per_step)

    def start(self) -> None:
        if self.module.control.rank == 0:
            self._build_coordinator()
        self.wait("starting the engines", lambda: _together(self.pool.start(), self._scorer.start()))
        if self.module.bookkeeping.failure is not None:
            raise RunError(self.module.bookkeeping.failure)
        if self.ended is None:
            self._publish()

    def _build_coordinator(self) -> None:
        config, trainer, model = self.config, self.module.trainer, self.module.model_config
        folder = model_folder(model.name, weights=False)
        self.pool = config.engine.build(model.engine_config(), folder, max_length=self.max_length)
        self._scorer = config.rewards.build(config.max_tokens)
        self.sampling = Sampling(
            config.max_tokens, config.temperature, config.top_p, stop_tokens(model.name), tuple(config.stop_strings)
        )
        rules = Rules(
            sampling=self.sampling,
            samples=config.samples_per_prompt,
            seed=config.seed,
            active_sampling=config.active_sampling,
            retire_pass_rate=config.retire_pass_rate,
            max_useless_groups=config.max_useless_groups or 32 * config.prompts_per_step,
            take_turns=self.pool.takes_turns,
            waves=config.max_staleness == 0 and self.pool.deterministic,
        )
        cursor = PromptCursor(lambda epoch: self.dataset.order(config.seed, epoch))
        ledger = Ledger(cursor, config.prompts_per_step, config.max_staleness, trainer.max_steps)
        self._env = SingleTurnEnv(self.dataset.tokenizer, self._scorer)
        coordinator = Coordinator(ledger, self.dataset, self._env, self.pool, rules)
        if trainer.global_step in self.folder.checkpoint_steps():
            saved = read_groups(self.folder.checkpoint(trainer.global_step) / LEDGER_FILE, SavedLedger)
            check_settings(saved.settings, config.fixed_settings(self.dataset))
            coordinator.restore(saved)
        self._loop = BackgroundLoop()
        self.coordinator = coordinator

    def wait(self, phase: str, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Runs `work` on rank 0's event loop for as long as it takes, and returns its result there.

        Meanwhile the ranks keep exchanging short messages, so no collective times out, a signal to any rank is heard
        at once, and a restarted engine gets its weights. If the run must stop, `ended` says why on every rank.
        """
        control = self.module.control
        task = self._loop.start(work()) if control.rank == 0 else None
        while True:
            self.module.watchdog.mark(phase)
            message, text = control.broadcast(self._poll(task) if task else None)
            if cancellations := [r for r in control.gather(_upstream.cancel_reason(self.module.trainer)) if r]:
                message, text = (message, text) if message == "error" else ("stop", cancellations[0])
            if message == "done":
                return task.result() if task else None
            if message == "publish":
                self._publish()
            elif message in ("stop", "solved", "error"):
                if task:
                    self._loop.run(self._coordinator.halt())
                    self._loop.cancel(task)
                self.ended = text
                self.module.bookkeeping.solved |= message == "solved"
                self.module.bookkeeping.cut_short |= message == "stop"
                if message == "error":
                    self.module.bookkeeping.failure = text
                return None

    def _poll(self, task: "asyncio.Task[Any]") -> tuple[str, str]:
        if not self._loop.is_done(task, POLL_SECONDS):
            return "publish" if self.pool.needs_weights else "wait", ""
        error = task.exception()
        if error is None:
            return "done", ""
        if isinstance(error, NothingToLearn) and error.solved:
            return "solved", str(error)
        is_explained = isinstance(error, NothingToLearn | RunError | UsageError)
        return "error", str(error) if is_explained else "".join(traceback.format_exception(error)).rstrip()

    @contextlib.asynccontextmanager
    async def borrow_engines(self) -> AsyncIterator[tuple[Env, Engine]]:
        """For work between steps, inside `wait`: engines that take turns run meanwhile."""
        before = await self.pool.tokens_generated()
        await self._coordinator.resume()
        yield self._env, self.pool
        if self.pool.takes_turns:
            await self._coordinator.pause()
        # None of this belongs in the next step's rates.
        self._tokens_generated += await self.pool.tokens_generated() - before
        self._coordinator.generating.lap()

    def next_rollouts(self) -> StepRollouts | None:
        if self.ended is None:
            self.wait("waiting for a batch", lambda: self._coordinator.wait_for_batch())
        if self.ended is not None or self.coordinator is None:
            return None
        return self._loop.run(self.coordinator.take_batch())

    def step_done(self) -> None:
        started = time.perf_counter()
        self._publish()
        if self.coordinator is not None:
            seconds = time.perf_counter() - started
            self.module.record_metrics(self._loop.run(self._advance()) | {metric_names.TIME_WEIGHT_SYNC: seconds})

    def _publish(self) -> None:
        self.module.watchdog.mark("sending weights")
        weights = self.module.learner.weights()
        if self.coordinator is None:
            for _ in weights.tensors():
                pass  # Gathering sharded weights takes every rank.
            return
        try:
            self.pool.publish(self.module.trainer.global_step, weights)
        except RunError as error:
            log.debug(f"The engines are gone; the next wait will save and stop the run: {error}")
        if self.pool.takes_turns:
            release_cpu_threads()

    async def _advance(self) -> dict[str, float]:
        coordinator = self._coordinator
        await coordinator.published()
        before, self._tokens_generated = self._tokens_generated, await self.pool.tokens_generated()
        return {
            metric_names.TIME_GENERATION: coordinator.generating.lap(),
            metric_names.TIME_SCORING: coordinator.scoring.lap(),
            metric_names.GENERATED_TOKENS: self._tokens_generated - before,
            metric_names.RETIRED_PROMPTS: len(coordinator.ledger.cursor.retired),
            metric_names.ENGINE_RESTARTS: self.pool.restarts,
        }

    def save(self, checkpoint: Path) -> None:
        if self.coordinator is not None:
            saved = self._loop.run(self.coordinator.snapshot())
            settings = self.config.fixed_settings(self.dataset)
            write_groups(checkpoint / LEDGER_FILE, dataclasses.replace(saved, settings=settings))

    def finish(self) -> None:
        self.module.watchdog.mark("stopping the engines")
        if self.coordinator is not None:
            self._loop.run(self.coordinator.halt())
            # The checkpointer will not save this step twice, but tokens were drawn since it did.
            if (step := self.module.trainer.global_step) in self.folder.checkpoint_steps():
                self.save(self.folder.checkpoint(step))

    def close(self) -> None:
        if (coordinator := self.coordinator) is not None:
            self.coordinator = None
            self._loop.run(coordinator.close())
            self._loop.run(_together(self.pool.close(), self._scorer.close()))
            self._loop.close()

    @property
    def _coordinator(self) -> Coordinator:
        assert self.coordinator is not None
        return self.coordinator


async def _together(*coroutines: Coroutine[Any, Any, None]) -> None:
    await asyncio.gather(*coroutines)

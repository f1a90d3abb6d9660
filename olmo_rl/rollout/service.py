"""Batches of scored episodes, sampled in the background, for any training loop."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from olmo_rl import metric_names
from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.embedded.threads import release_cpu_threads
from olmo_rl.engines.pool import EnginePool
from olmo_rl.envs.environments import Environments
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import context_length, model_folder, stop_tokens
from olmo_rl.processes.background import BackgroundLoop
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.rollout.coordinator import Coordinator, Rules
from olmo_rl.rollout.group import Workers
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups, write_groups
from olmo_rl.store.settings import check_settings
from olmo_rl.types import Weights

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.25


class RolloutService:
    """Owns the engines, the verifiers and the ledger, on a thread of its own. It needs no `Trainer`.

        with RolloutService(RolloutConfig(max_staleness=2), dataset, model, steps=100) as service:
            service.publish(learner.weights())
            for _ in range(100):
                batch = service.next_batch()
                train_on(batch.trained)
                service.publish(learner.weights())  # Completions under way go on with these weights.
            service.snapshot("ledger.parquet")  # For `resume_from`.

    One thread of one process calls it. With `steps`, it samples nothing for later steps. `max_length` is the longest
    sequence that the engines must hold, by default the dataset's `max_prompt_tokens` and `max_tokens` together. The
    engines leave the first GPUs to this machine's `learners`. With `compare_parts`, active sampling keeps a group whose
    rewards are equal if their named parts differ.

    While a call waits, `on_wait` runs four times a second on the caller's thread. It is told whether a restarted engine
    needs the weights again, and may raise to end the wait. By default, the service sends the last weights itself.
    """

    def __init__(
        self,
        config: RolloutConfig,
        dataset: PromptDataset,
        model: ModelConfig,
        *,
        steps: int | None = None,
        resume_from: Path | str | None = None,
        max_length: int | None = None,
        learners: int | None = None,
        on_wait: Callable[[bool], None] | None = None,
        compare_parts: bool = False,
    ) -> None:
        config.check(dataset)
        self.config = config
        self.sampling = config.sampling(dataset.renderer, stop_tokens(model.source))
        self.metrics: dict[str, float] = {}
        """What sampling and scoring cost in the last step."""
        self._dataset = dataset
        self._on_wait = on_wait or self._send_weights_again
        self._weights: Weights | None = None
        self._tokens_counted = 0
        self._reward_fingerprint = config.reward_fingerprint()

        max_length = max_length or dataset.max_prompt_tokens + config.max_tokens
        self.engines, self._scorer, self._environments = self._build_workers(model, max_length, learners)
        chat = ConversationRenderer(dataset.renderer, config.tool_format, config.describe_tools)
        self._workers = Workers(self.engines, self._scorer, self._environments, chat, max_length)
        ledger = Ledger(config.cursor(dataset), config.prompts_per_step, config.max_staleness, steps)
        self.coordinator = Coordinator(ledger, dataset, self._workers, self._rules(compare_parts))
        if resume_from is not None:
            self._restore(read_groups(Path(resume_from), SavedLedger))
        self._loop = self._build_loop()
        self._is_closed = False

    @property
    def version(self) -> int:
        """How many steps were taken, which is also the version of the engines' weights."""
        return self.coordinator.ledger.version

    def start(self) -> None:
        """Starts the engines, the verifiers and the environments. `with` calls it."""
        self._wait_for(self._start_workers(), "starting the engines and the verifiers")

    def publish(self, weights: Weights) -> None:
        """Gives the engines weights: once at the start, and then after each batch, whether it was trained on or not."""
        ends_a_step = self.coordinator.ledger.is_training
        self._weights = weights
        try:
            self.engines.publish(self.version + ends_a_step, weights)
        except RunError as error:
            # The step must still end, so that the caller can save.
            log.debug(f"The engines are gone, which the next wait will report: {error}")
        if self.engines.takes_turns:
            release_cpu_threads()
        if ends_a_step:
            self.metrics = self._loop.run(self._end_step())

    def next_batch(self) -> StepRollouts:
        """Waits for `prompts_per_step` groups that are worth training on. Raises `NothingToLearn` if none will come."""
        if self._weights is None or self.coordinator.ledger.is_training:
            raise UsageError("Call publish(learner.weights()) before each next_batch().")
        if self.version == self.coordinator.ledger.last_step:
            raise UsageError(f"The service has given all its {self.version} batches. Raise its `steps`.")
        self._wait_for(self.coordinator.wait_for_batch(), "waiting for a batch")
        return self._loop.run(self.coordinator.take_batch())

    def borrow(self, work: Callable[[Workers], Coroutine[Any, Any, T]]) -> T:
        """Runs other work on the engines and verifiers between two steps, as an evaluation does."""
        return self._wait_for(self._lend_workers(work), "evaluating")

    def pause(self) -> None:
        """Stops sampling until the next `next_batch`, so that a `snapshot` has every token that was drawn."""
        self._loop.run(self.coordinator.halt())

    def snapshot(self, path: Path | str) -> None:
        """Saves the place in the data and every group that no batch has held yet, with its tokens so far."""
        if self.coordinator.ledger.is_training:
            raise UsageError("Call publish(learner.weights()) before snapshot(): it is taken between steps.")
        saved = self._loop.run(self.coordinator.snapshot())
        settings = self.config.fixed_settings(self._dataset)
        write_groups(Path(path), dataclasses.replace(saved, settings=settings, rewards=self._reward_fingerprint))

    def close(self) -> None:
        """Ends all that `start` began. What no `snapshot` holds is lost."""
        if not self._is_closed:
            self._is_closed = True
            self._loop.run(self._close_workers())
            self._loop.close()

    def __enter__(self) -> "RolloutService":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_workers(
        self, model: ModelConfig, max_length: int, learners: int | None
    ) -> tuple[EnginePool, Scorer, Environments]:
        self._dataset.warn_past_context(context_length(model.engine_config()), self.config.max_tokens)
        folder = model_folder(model.source, weights=False)
        engines = self.config.engine.build(model.engine_config(), folder, max_length=max_length, learners=learners)
        dataset = self._dataset
        scorer = self.config.rewards.build(self.config.max_tokens, tokenizer=dataset.tokenizer, names=dataset.verifiers)
        return engines, scorer, Environments(self.config, self.config.rewards.code)

    def _build_loop(self) -> BackgroundLoop:
        return BackgroundLoop("rollouts", self.config.idle_seconds)

    def _rules(self, compare_parts: bool) -> Rules:
        config = self.config
        return Rules(
            sampling=self.sampling,
            samples=config.samples_per_prompt,
            seed=config.seed,
            active_sampling=config.active_sampling,
            retire_pass_rate=config.retire_pass_rate,
            max_useless_groups=config.max_useless_groups or 32 * config.prompts_per_step,
            take_turns=self.engines.takes_turns,
            # Episodes of turns move on as their environments answer, so their timing cannot be fixed.
            waves=config.max_staleness == 0 and self.engines.deterministic and not config.has_turns,
            compare_parts=compare_parts,
        )

    def _restore(self, saved: SavedLedger) -> None:
        check_settings(saved.settings, self.config.fixed_settings(self._dataset))
        count = self.coordinator.restore(saved, same_rewards=saved.rewards == self._reward_fingerprint)
        # A snapshot of format 1 does not say how it was scored, so its groups are scored again without a word.
        if count and saved.rewards is not None:
            log.warning(
                f"The rewards or the answers have changed since the save, so the {count} groups that were waiting "
                "to be trained on are scored again."
            )

    def _wait_for(self, work: Coroutine[Any, Any, T], purpose: str) -> T:
        """Waits for as long as tokens are drawn or episodes are scored. If it raises, sampling is paused."""
        task = self._loop.run(_as_task(work))
        polls_a_check = max(1, round(self.config.idle_seconds / 10 / POLL_SECONDS))
        polls, idle_polls, progress = 0, 0, None
        try:
            while True:
                is_done = bool(self._loop.run(asyncio.wait([task], timeout=POLL_SECONDS))[0])
                if is_done and task.exception() is not None:
                    return task.result()  # It raises. An error comes ahead of whatever `on_wait` would report.
                self._on_wait(self.engines.needs_weights)
                if is_done:
                    return task.result()
                # Polls are counted, and not seconds: time during which this process was suspended is nobody's fault.
                polls += 1
                if polls % polls_a_check == 0:
                    before, progress = (
                        progress,
                        (self._loop.run(self.engines.tokens_generated()), self._workers.results),
                    )
                    idle_polls = idle_polls + polls_a_check if progress == before else 0
                if idle_polls * POLL_SECONDS >= self.config.idle_seconds:
                    raise RunError(
                        f"No token was drawn and nothing was scored for {self.config.idle_seconds:g} s while "
                        f"{purpose}. If it is only slow, raise data_loader.idle_seconds."
                    )
        except BaseException:
            # Paused first, because cancelled work saves the tokens that it has by then.
            self._loop.run(self.coordinator.halt())
            self._loop.run(_cancel(task))
            raise

    def _send_weights_again(self, needs_weights: bool) -> None:
        if needs_weights and self._weights is not None:
            self.publish(self._weights)

    async def _start_workers(self) -> None:
        await asyncio.gather(self.engines.start(), self._scorer.start(), self._environments.start())

    async def _close_workers(self) -> None:
        await self.coordinator.close()
        await asyncio.gather(self.engines.close(), self._scorer.close(), self._environments.close())

    async def _lend_workers(self, work: Callable[[Workers], Coroutine[Any, Any, T]]) -> T:
        before = await self.engines.tokens_generated()
        await self.coordinator.resume()
        result = await work(self._workers)
        if self.engines.takes_turns:
            await self.coordinator.pause()
        # None of this belongs in the next step's rates.
        self._tokens_counted += await self.engines.tokens_generated() - before
        self._workers.generating.lap()
        self._workers.scoring.lap()
        return result

    async def _end_step(self) -> dict[str, float]:
        await self.coordinator.published()
        before, self._tokens_counted = self._tokens_counted, await self.engines.tokens_generated()
        cache = await self.engines.cache_use()
        return {
            metric_names.ENGINE_CACHE_USE: cache.peak,
            metric_names.ENGINE_PREEMPTIONS: cache.preemptions,
            metric_names.TIME_GENERATION: self._workers.generating.lap(),
            metric_names.TIME_SCORING: self._workers.scoring.lap(),
            metric_names.GENERATED_TOKENS: self._tokens_counted - before,
            metric_names.RETIRED_PROMPTS: len(self.coordinator.ledger.cursor.retired),
            metric_names.ENGINE_RESTARTS: self.engines.restarts,
        }


async def _as_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    return asyncio.create_task(work)


async def _cancel(task: "asyncio.Task[Any]") -> None:
    """Returns once the task has cleaned up."""
    task.cancel()
    await asyncio.wait([task])

"""Evaluation during training: on the training engines, while the learner waits, so on one weight version."""

import shutil
import time
from dataclasses import dataclass
from typing import Any

from olmo_core.train.callbacks import Callback

from olmo_rl import metric_names
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.protocol import Engine
from olmo_rl.envs.protocol import Env
from olmo_rl.errors import UsageError
from olmo_rl.evals.config import EvalConfig
from olmo_rl.evals.folder import EvalFolder
from olmo_rl.evals.sampling import evaluate, evaluation_settings
from olmo_rl.train import _upstream
from olmo_rl.train.loaders.rollouts import RolloutDataLoader


@dataclass
class EvalCallback(Callback):
    """Evaluates at step 0, every `config.every` steps, and at the end. `sets` is what `config.build` returns."""

    config: EvalConfig
    sets: dict[str, PromptDataset]

    def post_attach(self) -> None:
        if not isinstance(loader := self.trainer.data_loader, RolloutDataLoader):
            raise UsageError("EvalCallback samples from the engines of a RolloutDataLoader, and this Trainer has none.")
        self._loader = loader
        for prompts in self.sets.values():
            loader.config.rewards.check(prompts.verifier_rows)
            loader.max_length = max(loader.max_length, prompts.max_prompt_tokens + (self.config.max_tokens or 0))

    def pre_train(self) -> None:
        """Step 0, or an evaluation that the run was interrupted in."""
        self.post_step()
        _upstream.flush_metrics(self.trainer)

    def post_step(self) -> None:
        is_due = self.step % self.config.every == 0 or self.step == self.trainer.max_steps
        if is_due and self._loader.ended is None:
            self._evaluate()

    def post_epoch(self) -> None:
        if self._loader.module.bookkeeping.solved:
            self._evaluate()

    def _evaluate(self) -> None:
        if self.sets and not self.trainer.no_evals:
            self._loader.module.record_metrics(self._loader.wait("evaluating", self._sample_all) or {})

    async def _sample_all(self) -> dict[str, float]:
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        async with self._loader.borrow_engines() as (env, engine):
            for name in self.sets:
                for key, value in (await self._sample(name, env, engine)).items():
                    if isinstance(value, float):
                        metrics[f"eval/{name}/{key}"] = value
                        # Over all sets, under the name that open-instruct's dashboards use.
                        metrics[f"eval/{key}"] = metrics.get(f"eval/{key}", 0.0) + value / len(self.sets)
        return metrics | {metric_names.TIME_EVALUATION: time.perf_counter() - started}

    async def _sample(self, name: str, env: Env, engine: Engine) -> dict[str, Any]:
        loader, out = self._loader, self._loader.folder.evaluation(self.step, name)
        plan: dict[str, Any] = {
            "sampling": self.config.sampling(loader.sampling),
            "samples": self.config.samples,
            "seed": loader.config.seed,
            "version": self.step,
        }
        # A resume may change the evaluation's settings. What is finished stands; what is not starts again.
        if (finished := EvalFolder(out).summary()) is not None:
            return finished
        try:
            EvalFolder(out).summary(evaluation_settings(self.sets[name], **plan))
        except UsageError:
            shutil.rmtree(out)
        return await evaluate(self.sets[name], env, engine, out=out, **plan)

"""Evaluation during training: on the training engines, while the learner waits, so on one weight version."""

import dataclasses
import functools
import logging
import time
from dataclasses import dataclass
from typing import Any

from olmo_core.train.callbacks import Callback

from olmo_rl import metric_names
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.envs.environments import Environments
from olmo_rl.errors import UsageError
from olmo_rl.evals.config import EvalConfig
from olmo_rl.evals.folder import EvalFolder
from olmo_rl.evals.plan import EvalPlan, plan_evaluation
from olmo_rl.evals.sampling import evaluate
from olmo_rl.rollout.service import RolloutService
from olmo_rl.store.ending import Outcome
from olmo_rl.store.files import move_aside
from olmo_rl.train import _upstream
from olmo_rl.train.loaders.rollouts import RolloutDataLoader

log = logging.getLogger(__name__)


@dataclass
class EvalCallback(Callback):
    """Evaluates at step 0, every `config.every` steps, and at the end.

    evaluation = EvalConfig({"aime": "aime2025"}, every=100, samples=32)
    trainer.add_callback("eval", EvalCallback(evaluation, evaluation.build(data, tokenizer)))
    """

    config: EvalConfig
    sets: dict[str, PromptDataset]

    def post_attach(self) -> None:
        loader = self.trainer.data_loader
        if not isinstance(loader, RolloutDataLoader):
            raise UsageError("EvalCallback samples from the engines of a RolloutDataLoader, and this Trainer has none.")
        self._loader = loader
        self._plans: dict[str, EvalPlan] = {}
        for prompts in self.sets.values():
            loader.config.rewards.check_dataset(prompts)
            Environments(loader.config, loader.config.rewards.code).check_rows(prompts.rows())
            max_tokens = self.config.max_tokens or loader.config.max_tokens
            loader.max_length = max(loader.max_length, prompts.max_prompt_tokens + max_tokens)

    def pre_train(self) -> None:
        """Step 0, or an evaluation that the run was interrupted in."""
        self.post_step()
        _upstream.flush_metrics(self.trainer)

    def post_step(self) -> None:
        is_due = self.step % self.config.every == 0 or self.step == self.trainer.max_steps
        if is_due and self._loader.module.supervisor.early_ending is None:
            self._evaluate()

    def post_epoch(self) -> None:
        """A run that stops early, because its task is solved, still gets its last evaluation."""
        if self._loader.module.supervisor.ending.outcome == Outcome.SOLVED:
            self._evaluate()

    def _evaluate(self) -> None:
        if self.sets and not self.trainer.no_evals:
            self._loader.module.record_metrics(self._loader.run_on_service("evaluating", self._evaluate_all) or {})

    def _evaluate_all(self, service: RolloutService) -> dict[str, float]:
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        for name in self.sets:
            for figure, value in self._evaluate_set(service, name).items():
                if isinstance(value, float):
                    metrics[metric_names.EVAL_SET_FIGURE.format(SET=name, FIGURE=figure)] = value
                    # Over all sets, under the name that open-instruct's dashboards use.
                    overall = metric_names.EVAL_FIGURE.format(FIGURE=figure)
                    metrics[overall] = metrics.get(overall, 0.0) + value / len(self.sets)
        return metrics | {metric_names.TIME_EVALUATION: time.perf_counter() - started}

    def _evaluate_set(self, service: RolloutService, name: str) -> dict[str, Any]:
        run = self._loader.folder
        folder = EvalFolder(run.evaluation(self.step, name))
        # A resume may change the evaluation's settings. What is finished stands; what is not starts again.
        if (finished := folder.summary()) is not None:
            return finished
        if name not in self._plans:
            sampling = self.config.sampling(service.sampling)
            self._plans[name] = plan_evaluation(name, self.sets[name], service.config, sampling, self.config.samples)
        plan = dataclasses.replace(self._plans[name], version=self.step)
        try:
            folder.summary(plan.settings)
        except UsageError:
            aside = move_aside([folder.path], run.path)
            log.warning(f"The unfinished evaluation {folder.path} had other settings. It is now in {aside}.")
        return service.borrow(functools.partial(evaluate, plan=plan, out=folder.path))

"""GRPO as an OLMo-core train module."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.advantages import Normalization
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.store.witness import Testimony
from olmo_rl.train.base_module import LearnerTrainModule, LearnerTrainModuleConfig
from olmo_rl.train.loaders.groups import GroupLoader, GroupLoaderCallback
from olmo_rl.train.policy_batch import plan_updates, with_input
from olmo_rl.types import Datum


@dataclass
class PolicyTrainModuleConfig(LearnerTrainModuleConfig):
    """Takes the place of `TransformerTrainModuleConfig`."""

    loss: PolicyLossConfig = field(default_factory=PolicyLossConfig)
    """The objective."""
    advantages: Normalization = "centered"
    """Rewards minus their group's mean; `standard` also divides by its standard deviation."""
    mini_batches: int = 1
    """Optimizer updates in one pass over a step's batch."""
    epochs: int = 1
    """Passes over each step's batch."""
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    """The reference policy, which exists only if `loss.kl_weight` is above 0."""

    def validate(self) -> None:
        super().validate()
        self.loss.validate()
        self.reference.validate()
        if min(self.mini_batches, self.epochs) < 1:
            raise UsageError("train_module.mini_batches and train_module.epochs must be at least 1.")

    def build(self, model: ModelConfig) -> "PolicyTrainModule":  # type: ignore[override]
        return PolicyTrainModule(model, self)


class PolicyTrainModule(LearnerTrainModule):
    """Trains on batches of the form `{"groups": [Group, ...], "temperature": float}`."""

    def __init__(self, model: ModelConfig, config: PolicyTrainModuleConfig) -> None:
        super().__init__(Learner(config, model), config)
        self.config = config
        self.reference = config.reference.build(self.learner) if config.loss.kl_weight else None
        self.metrics: dict[str, float] = {}
        """Those of the last step."""
        self._testimony: Testimony | None = None
        self._steps = 0

    def on_attach(self) -> None:
        super().on_attach()
        if isinstance(loader := self.trainer.data_loader, GroupLoader):
            loader.attach(self)
            self.trainer.add_callback("olmo_rl_rollouts", GroupLoaderCallback(loader, self))

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        """Takes every update of the step but the last, whose gradient is left for `optim_step`."""
        self.watchdog.mark("training")
        config, learner, temperature = self.config, self.learner, batch.get("temperature", 1.0)
        started = time.perf_counter()
        updates, skipped = plan_updates(
            batch["groups"], config.advantages, config.loss.average, config.mini_batches, self.reference is not None
        )
        if self.reference is not None:
            updates = [with_input(d, "reference", self.reference.forward(d, temperature=temperature)) for d in updates]
        if dry_run:
            learner.forward_backward(updates[0], config.loss, temperature=temperature)
            learner.zero_grads()
            return

        self._started = started
        self._testimony = Testimony(config.epochs, witnessed=config.witness, skipped=skipped)
        self._sums: Counter[str] = Counter()
        self._grad_norms: list[float] = []
        # The first mini-batch meets unchanged weights, so its own pass gives its old log-probs.
        if not config.loss.old_from_sampler:
            updates[1:] = [with_input(d, "old", learner.forward(d, temperature=temperature)) for d in updates[1:]]
        for turn in range(config.epochs * len(updates)):
            if turn:
                self._apply_update()
            self._data: list[Datum] = updates[turn % len(updates)]
            result = learner.forward_backward(self._data, config.loss, temperature=temperature)
            self._pending_metrics = result.metrics
            if turn == 0 and config.epochs > 1 and not config.loss.old_from_sampler:
                updates[0] = with_input(self._data, "old", result.logprobs)

    def optim_step(self) -> None:
        self._apply_update()
        self._data = []
        self._steps = self._steps + 1 if self._attached is None else self.trainer.global_step
        if self.reference is not None:
            self.reference.after_step(self._steps)
        applied, tokens = len(self._grad_norms), self._sums.pop("tokens", 0)
        # Losses are already weighted means of their update; the rest are sums over tokens.
        self.metrics = {metric_names.POLICY_LOSS: 0.0} | {
            name: total / (applied if name in (metric_names.POLICY_LOSS, metric_names.KL_LOSS) else max(tokens, 1))
            for name, total in self._sums.items()
        }
        self.metrics |= {
            metric_names.GRAD_NORM: fmean(self._grad_norms or [0.0]),
            metric_names.SKIPPED_UPDATES: self.config.epochs * self.config.mini_batches - applied,
            metric_names.LEARNING_RATE: float(self.learner.optim.param_groups[0]["lr"]),
            metric_names.TRAINED_TOKENS: tokens,
            metric_names.TIME_TRAINING: time.perf_counter() - self._started,
        }
        self.record_metrics(self.metrics)

    def _apply_update(self) -> None:
        assert self._testimony is not None, "call train_batch before optim_step"
        result = self.update()
        if result.skipped:
            self._testimony.abandoned += [str(datum.id) for datum in self._data]
            self._testimony.culprits += result.culprits
            return
        self._testimony.visits += result.visits
        self._grad_norms.append(result.grad_norm)
        self._sums.update(self._pending_metrics)
        self._sums["tokens"] += sum(len(datum.model_input) - datum.first_target for datum in self._data)

    def take_testimony(self) -> Testimony:
        """What the witness saw since this was last called."""
        testimony, self._testimony = self._testimony, None
        return testimony or Testimony(self.config.epochs, step_skipped=True)

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        state = super().state_dict(optim=optim)
        if self.reference is not None and optim is not False:
            state["reference"] = self.reference.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({name: part for name, part in state_dict.items() if name != "reference"})
        if self.reference is not None:
            # A run that starts from another's weights measures its divergence from those.
            self.reference.load_state_dict(state_dict.get("reference", state_dict["model"]))

    def save_state_dict_direct(self, folder: Path, **options: Any) -> None:
        super().save_state_dict_direct(folder, **options)
        if self._attached is not None and isinstance(loader := self.trainer.data_loader, GroupLoader):
            loader.save(Path(folder).parent)

"""GRPO as an OLMo-core train module."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_at_most
from olmo_rl.learner.batch import Batch
from olmo_rl.learner.core import Learner
from olmo_rl.learner.gpu_usage import take_gpu_metrics
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.learner.routing_metrics import take_routing_metrics
from olmo_rl.learner.teacher import Teacher, TeacherConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.objectives.advantages import ADVANTAGES, NEED_GROUPS, AdvantageEstimator
from olmo_rl.objectives.plugins import check_choice
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.store.objective_state import read_objective_state, write_objective_state
from olmo_rl.store.path_fields import PathKind, holds
from olmo_rl.store.witness import WitnessRecord, read_witness_record
from olmo_rl.train.base_module import LearnerTrainModule, LearnerTrainModuleConfig
from olmo_rl.train.loaders.groups import GroupLoader, GroupLoaderCallback
from olmo_rl.train.loaders.rollouts import RolloutDataLoader
from olmo_rl.train.policy_batch import StepPlan, plan_step
from olmo_rl.train.policy_shares import ShareDealer

log = logging.getLogger(__name__)


@dataclass
class PolicyTrainModuleConfig(LearnerTrainModuleConfig):
    """Takes the place of `TransformerTrainModuleConfig`.

    PolicyTrainModuleConfig(optim=AdamWConfig(lr=1e-6), mini_batches=2).build(ModelConfig("tiny"))
    """

    loss: PolicyLossConfig = field(default_factory=PolicyLossConfig)
    """The objective."""
    advantages: str | Callable[..., Any] = field(
        default="centered", metadata=holds(PathKind.FUNCTION, builtin=ADVANTAGES)
    )
    """`centered` is a reward less its group's mean. Or `standard`, `maxrl`, `gdpo`, `batch`, `none`, `file.py:name`."""
    mini_batches: int = 1
    """Optimizer updates in one pass over a step's batch."""
    epochs: int = 1
    """Passes over each step's batch."""
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    """The reference policy, which exists only if `loss.kl_weight` is above 0."""
    advantage_settings: dict[str, Any] = field(default_factory=dict)
    """The advantage function's own keyword arguments, such as `weights` for `gdpo`."""
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    """A model to distill from."""

    def validate(self) -> None:
        super().validate()
        self.loss.validate()
        self.reference.validate()
        self.teacher.validate()
        check_choice("train_module.advantages", self.advantages, ADVANTAGES)
        if min(self.mini_batches, self.epochs) < 1:
            raise UsageError("train_module.mini_batches and train_module.epochs must be at least 1.")
        check_at_most(self, "train_module.", epochs=10_000)
        if self.advantages == "none" and self.teacher.name is None and self.loss.is_built_in:
            raise UsageError("train_module.advantages=none leaves nothing to learn from without a teacher.name.")

    def check_sampling(self, sampling: RolloutConfig) -> None:
        """Refuses batches from which these advantages could learn nothing, or on which they would fail."""
        if self.advantages == "none" and sampling.active_sampling:
            raise UsageError(
                "train_module.advantages=none ignores rewards, but active sampling would drop each group whose "
                "rewards are equal. Add --no-active-sampling."
            )
        if sampling.samples_per_prompt == 1 and self.advantages in NEED_GROUPS:
            raise UsageError(
                f"data_loader.samples_per_prompt must be at least 2 with train_module.advantages={self.advantages}, "
                "which compares the samples of a prompt. For one sample, set train_module.advantages=batch."
            )
        rewards = sampling.rewards
        has_penalty = (rewards.overlong_tokens and rewards.overlong_penalty > 0) or (rewards.truncated_reward or 0) < 0
        if self.advantages == "maxrl" and has_penalty:
            raise UsageError(
                "train_module.advantages=maxrl needs rewards of 0 or more. Set data_loader.rewards.overlong_tokens=0, "
                "and data_loader.rewards.truncated_reward to 0 or null."
            )

    def check(self, model: ModelConfig) -> None:
        """Everything that can be found wrong without weights. It loads the user's loss and advantage."""
        self.validate()
        self.loss.build()
        AdvantageEstimator(self.advantages, self.advantage_settings)
        self.teacher.check(model)

    def build(self, model: ModelConfig) -> "PolicyTrainModule":  # type: ignore[override]
        self.check(model)
        return PolicyTrainModule(model, self)


@dataclass
class _Step:
    """The step under way."""

    plan: StepPlan
    """Empty on every rank but 0."""
    record: WitnessRecord
    started: float
    pending_update: int = 0
    """The mini-batch whose gradient waits for the optimizer."""
    pending_sums: Counter[str] = field(default_factory=Counter)
    sums: Counter[str] = field(default_factory=Counter)
    """The loss's metrics, over all tokens of the updates that were applied."""


class PolicyTrainModule(LearnerTrainModule):
    """Trains on batches of the form `{"groups": [Group, ...], "temperature": float}`.

    Only rank 0's groups are read: it plans the step, and sends each rank its packs.
    """

    def __init__(self, model: ModelConfig, config: PolicyTrainModuleConfig) -> None:
        self._loss = config.loss.build(config.teacher.weight if config.teacher.name else 0.0)
        self._estimator = AdvantageEstimator(config.advantages, config.advantage_settings)
        self._code_checksums: dict[str, int] = {}
        for plugin in (self._loss.plugin, self._estimator.plugin):
            if plugin.source_checksum is not None:
                self._code_checksums[plugin.name] = plugin.source_checksum
        super().__init__(Learner(config, model), config)
        self.config, learner = config, self.learner
        self.reference = config.reference.build(learner) if config.loss.kl_weight else None
        self._teacher = Teacher(config.teacher.name, learner) if config.teacher.name else None
        self._dealer = ShareDealer(
            self.control, learner.packing, dp_rank=learner.ranks.dp_rank, model_width=learner.model.d_model
        )
        self.metrics: dict[str, float] = {}
        """Those of the last step."""
        self._step: _Step | None = None
        self._steps_taken = 0
        if self.control.rank == 0:
            for warning in config.loss.warnings():
                log.warning(warning)

    def on_attach(self) -> None:
        super().on_attach()
        if isinstance(loader := self.trainer.data_loader, GroupLoader):
            loader.attach(self)
            self.trainer.add_callback("olmo_rl_rollouts", GroupLoaderCallback(loader, self, self.take_witness_record))
        if isinstance(loader, RolloutDataLoader):
            self.config.check_sampling(loader.config)
            loader.compare_parts = self.config.advantages == "gdpo"

    def pre_train(self) -> None:
        super().pre_train()
        if self.control.rank == 0 and isinstance(loader := self.trainer.data_loader, GroupLoader):
            self._warn_of_changed_code(loader.earlier_witness())

    def _warn_of_changed_code(self, witness: Path) -> None:
        """A config names the user's files, and so cannot tell that they were edited."""
        if self._code_checksums and witness.exists():
            recorded = read_witness_record(witness).code_checksums
            for code, checksum in self._code_checksums.items():
                if recorded.get(code, checksum) != checksum:
                    log.warning(f"The file of {code} has changed since the step that {witness} records.")

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        """Takes every update of the step but the last, whose gradient is left for `optim_step`."""
        self.watchdog.mark("training")
        config, learner, temperature = self.config, self.learner, batch.get("temperature", 1.0)
        started = time.perf_counter()
        plan = self._plan_on_rank_zero(batch)
        shares = [self._dealer.deal(sequences) for sequences in plan.updates]
        for share in shares:
            for name, model in (("reference", self.reference), ("teacher", self._teacher)):
                if model is not None:
                    share.set_input(name, model.logprobs(share, temperature))
        if dry_run:
            learner.accumulator.add(shares[0], self._loss, temperature)
            learner.zero_grads()
            return

        record = WitnessRecord(
            config.epochs,
            witnessed=config.witness,
            skipped=plan.skipped,
            advantaged_tokens=None if self._estimator.is_against_group_mean else plan.advantaged_tokens,
            users_loss=not config.loss.is_built_in,
            code_checksums=self._code_checksums,
        )
        self._step = _Step(plan, record, started)
        self._run_updates(self._step, shares, temperature)

    def _plan_on_rank_zero(self, batch: dict[str, Any]) -> StepPlan:
        """If rank 0 refuses the batch, as when the user's advantage fails on it, all ranks do."""
        plan, refusal = StepPlan(updates=[[]] * self.config.mini_batches), None
        if self.control.rank == 0:
            try:
                plan = self._plan(batch)
            except UsageError as error:
                refusal = error
        if (message := self.control.broadcast(refusal and str(refusal))) is not None:
            raise refusal or UsageError(message)
        return plan

    def _plan(self, batch: dict[str, Any]) -> StepPlan:
        if not 0 < batch.get("temperature", 1.0) < math.inf:
            raise UsageError(f"The temperature must be above 0, not {batch['temperature']}.")
        # Any of these can give a gradient to a sample with no advantage.
        has_other_terms = self.reference is not None or self._teacher is not None or not self.config.loss.is_built_in
        plan = plan_step(
            batch["groups"],
            self._estimator(batch["groups"]),
            self.config.loss,
            mini_batches=self.config.mini_batches,
            keep_zero_advantage=has_other_terms,
            max_tokens=batch.get("max_tokens"),
        )
        plan.check_tokens(self.learner.model.vocab_size)
        return plan

    def _run_updates(self, step: _Step, shares: list[Batch], temperature: float) -> None:
        learner, needs_old = self.learner, not self.config.loss.old_from_sampler
        # The first mini-batch meets unchanged weights, so its own pass gives its old log-probs.
        if needs_old:
            for share in shares[1:]:
                share.set_input("old", learner.policy.logprobs(share, learner.packing, temperature))
        for turn in range(self.config.epochs * len(shares)):
            if turn:
                self._apply_update(step)
            step.pending_update = turn % len(shares)
            own = learner.accumulator.add(shares[step.pending_update], self._loss, temperature)
            if turn == 0 and needs_old:
                shares[0].set_input("old", own.logprobs)
            own.metrics[metric_names.TRAINED_TOKENS] = sum(map(len, own.logprobs.values()))
            step.pending_sums = Counter()
            for rank_sums in learner.ranks.gather(own.metrics):
                step.pending_sums.update(rank_sums)

    def _apply_update(self, step: _Step) -> None:
        result = self.update()
        if result.skipped:
            step.record.abandoned += dict.fromkeys(s.sample for s in step.plan.updates[step.pending_update])
            step.record.culprits += result.culprits
            return
        step.record.visits += result.visits
        step.record.grad_norms.append(result.grad_norm)
        step.sums.update(step.pending_sums)

    def optim_step(self) -> None:
        assert self._step is not None, "call train_batch before optim_step"
        self._apply_update(self._step)
        self._step.plan = StepPlan()  # It holds every token of the step.
        self._steps_taken = self._steps_taken + 1 if self._attached is None else self.trainer.global_step
        if self.reference is not None:
            self.reference.after_step(self._steps_taken)
        self.metrics = self._step_metrics(self._step)
        self.metrics |= take_gpu_metrics(self.learner.ranks, self.metrics[metric_names.TIME_TRAINING])
        self.metrics |= take_routing_metrics(self.learner.policy)
        self.record_metrics(self.metrics)

    def _step_metrics(self, step: _Step) -> dict[str, float]:
        applied, tokens = len(step.record.grad_norms), step.sums[metric_names.TRAINED_TOKENS]
        metrics = {metric_names.POLICY_LOSS: 0.0}
        for name, total in step.sums.items():
            # Losses are already weighted means of their update; the rest are sums over tokens.
            is_loss = name in (metric_names.POLICY_LOSS, metric_names.KL_LOSS)
            metrics[name] = total / (applied if is_loss else max(tokens, 1))
        return metrics | {
            metric_names.GRAD_NORM: fmean(step.record.grad_norms or [0.0]),
            metric_names.SKIPPED_UPDATES: self.config.epochs * self.config.mini_batches - applied,
            metric_names.LEARNING_RATE: float(self.learner.optim.param_groups[0]["lr"]),
            metric_names.TRAINED_TOKENS: tokens,
            metric_names.TIME_TRAINING: time.perf_counter() - step.started,
        }

    def take_witness_record(self) -> WitnessRecord:
        """What the witness saw since this was last called. Only rank 0's has the plan's part."""
        step, self._step = self._step, None
        return WitnessRecord(self.config.epochs, step_skipped=True) if step is None else step.record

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
        loss_states = self.control.gather(self._loss.plugin.state())
        if self.control.rank == 0:
            write_objective_state(Path(folder).parent, self._estimator.plugin.state(), loss_states)
        super().save_state_dict_direct(folder, **options)  # It checksums what the checkpoint holds by then.
        if self._attached is not None and isinstance(loader := self.trainer.data_loader, GroupLoader):
            loader.save(Path(folder).parent)

    def load_state_dict_direct(self, folder: str, *, load_optim_state: bool | None, **options: Any) -> None:
        super().load_state_dict_direct(folder, load_optim_state=load_optim_state, **options)
        if load_optim_state is not False:
            advantage_state, loss_states = read_objective_state(Path(folder).parent)
            self._estimator.plugin.load_state(advantage_state)
            self._loss.plugin.load_state(loss_states[self.control.rank % len(loss_states)])

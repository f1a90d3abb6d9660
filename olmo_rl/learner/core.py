"""The one training core: `forward`, `forward_backward` and `optim_step`, with no `Trainer`."""

import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from olmo_core.distributed import checkpoint
from torch import Tensor

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import RunError, UsageError
from olmo_rl.learner.accumulator import GradientAccumulator
from olmo_rl.learner.export import check_saved_shapes, export_model
from olmo_rl.learner.largest_pack import MEMORY_ADVICE, PackSize, run_largest_pack
from olmo_rl.learner.loading import copy_into
from olmo_rl.learner.optimizer import build_optimizer, change_settings, optimizer_state
from olmo_rl.learner.origin import check_base, origin_of
from olmo_rl.learner.parallel import Ranks
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.learner.stock_state import with_stock_keys
from olmo_rl.learner.weights import MergedWeights, whole
from olmo_rl.nn.config import ModelConfig, as_model_config
from olmo_rl.nn.packing import Packing
from olmo_rl.objectives.losses import TokenLoss, resolve_loss
from olmo_rl.store.integrity import require_whole, write_checksums
from olmo_rl.store.model_record import warn_of_another_precision, write_model_record
from olmo_rl.store.origin import Origin
from olmo_rl.store.prompting import write_prompting
from olmo_rl.types import Datum, Visit, Weights

log = logging.getLogger(__name__)

CustomLoss = Callable[[Sequence[Datum], list[Tensor]], tuple[Tensor, Mapping[str, Any]]]
"""From the data and their log-probs to one loss and its metrics."""


@dataclass(frozen=True)
class LossResult:
    """What a forward and backward pass gave. It is the same on every rank.

    result = learner.forward_backward(data, "cross_entropy")
    mean_loss = result.loss / len(data)
    """

    loss: float
    logprobs: list[Tensor]
    losses: list[float]
    """Each datum's part of the loss. A custom loss has no parts."""
    metrics: dict[str, float]
    """A token loss's metrics, summed over all targets, or a custom loss's own."""


@dataclass(frozen=True)
class StepResult:
    """What an optimizer step did. It is the same on every rank.

    if (result := learner.optim_step()).skipped:
        print("Not finite:", result.culprits)
    """

    grad_norm: float
    """Before clipping."""
    skipped: bool
    """A loss or a gradient was not finite, so the weights and the optimizer are unchanged."""
    culprits: list[str]
    """The ids (or `#index`) of the samples with a non-finite loss or gradient; all of them if none stands out."""
    visits: list[Visit]
    """What the witness saw. Empty after a skipped step."""


class Learner:
    """A model in training. Under torchrun every rank makes the same calls with the same whole list of data.

    With `scalar_head`, the model gives a score wherever it would give a log-prob, and ignores the target's id.

        learner = LearnerConfig().build(ModelConfig("tiny"))
        datum = Datum([1, 2, 3], {"target_tokens": [2, 3, 4], "weights": [0, 1, 1]})
        learner.forward_backward([datum], "cross_entropy")
        learner.optim_step(lr=1e-3)
    """

    def __init__(self, config: LearnerSettings, model: ModelConfig, *, scalar_head: bool = False):
        config.validate()
        model = as_model_config(model)
        model.validate()
        policy = ShardedModel(model, Ranks(config), scalar_head=scalar_head)
        self._set_up(model, policy, build_optimizer(config.optim, policy.module), policy.trained, origin_of(model))

    def _set_up(
        self,
        model: ModelConfig,
        policy: ShardedModel,
        optim: torch.optim.Optimizer,
        trained: dict[str, Tensor],
        origin: Origin,
    ) -> None:
        self.ranks = policy.ranks
        self.config = config = self.ranks.config
        self.device, self.dp_process_group = self.ranks.device, self.ranks.dp_group
        self.model_config, self.origin = model, origin
        self.policy, self.model = policy, policy.module
        self.packing = Packing(config.pack_tokens, 1 if config.deterministic else None, config.shared_prefix)
        self.optim, self._trained = optim, trained
        self.accumulator = GradientAccumulator(self.policy, self.packing, witnessed=config.witness)
        self.prompting: Mapping[str, Any] | None = None
        """The `prompting` of the dataset that it trains on, which its checkpoints and exports then carry."""
        self.version = 0
        """Counts the changes to the weights since this learner was built."""
        self.zero_grads()

    def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        """Each datum's log-probs: float32 on the CPU, in the shape of its targets, and 0 before its first target."""
        return self.policy.forward(data, self.packing, temperature)

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss_fn: str | TokenLoss,
        loss_fn_config: Mapping[str, float] | None = None,
        *,
        temperature: float = 1.0,
    ) -> LossResult:
        """Adds the gradient of the loss, summed over all targets, to that of earlier calls."""
        token_loss, needs = resolve_loss(loss_fn, loss_fn_config)
        batch = self.policy.read(data, temperature, needs)
        own = self.accumulator.add(batch, token_loss, temperature)
        parts, totals = [0.0] * len(data), Counter[str]()
        for rank_losses, rank_metrics in self.ranks.gather((own.losses, own.metrics)):
            totals.update(rank_metrics)
            for index, loss in rank_losses.items():
                parts[index] += loss
        return LossResult(sum(parts, 0.0), self.policy.collect(batch, own.logprobs), parts, dict(totals))

    def forward_backward_custom(
        self, data: Sequence[Datum], loss_fn: CustomLoss, *, temperature: float = 1.0
    ) -> LossResult:
        """Like `forward_backward`, for any differentiable function of all the data's log-probs.

        The loss needs every log-prob before any gradient, so all packs but a rank's last go forward twice.
        """
        batch = self.policy.read(data, temperature)
        passes = list(self.policy.passes(batch, self.packing))
        if not passes:
            return LossResult(0.0, [], [], {})
        found: dict[int, np.ndarray] = {}
        for work in passes:
            with torch.set_grad_enabled(work is passes[-1]):
                values = self.policy.run(work, temperature).values
            found |= work.split(values)
        logprobs = [tensor.requires_grad_() for tensor in self.policy.collect(batch, found)]
        try:
            loss, metrics = loss_fn(data, logprobs)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise UsageError("A custom loss must return one number, computed with torch from the log-probs.")
            slopes = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        except Exception:
            self.policy.reshard()
            raise
        self.accumulator.is_finite &= bool(loss.isfinite())
        for work in reversed(passes):
            if work is not passes[-1]:
                values = self.policy.run(work, temperature).values
            slope = torch.cat([slopes[i][data[i].first_target :].flatten() for i in work.members] or [torch.zeros(1)])
            work.is_last = work is passes[0]
            self.accumulator.backward(batch, work, values, values * slope.to(self.device))
        numbers = {name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in metrics.items()}
        return LossResult(loss.item(), [tensor.detach() for tensor in logprobs], [], numbers)

    def try_largest_pack(self, longest_sequence: int = 0) -> None:
        """Runs the largest pack that could come, beside the optimizer's state, so that a lack of memory shows now.

        It changes no weight, and drops any accumulated gradient.
        """
        size = PackSize.largest(self.config, longest_sequence)
        self.zero_grads()
        try:
            run_largest_pack(self.policy, self.optim, size)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"A pack of {size.rows:,} tokens does not fit in the GPU's memory. {MEMORY_ADVICE}"
            ) from error

    def optim_step(self, **settings: Any) -> StepResult:
        """Applies the accumulated gradient, if there is one, and clears it.

        Keywords such as `lr`, `betas`, `eps` and `weight_decay` change the optimizer's settings from this step on.
        """
        change_settings(self.optim, settings)
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        self._sum_over_ranks(gradients)
        norm = float(whole(torch.nn.utils.get_total_norm(gradients)))
        report = self.accumulator.report(math.isfinite(norm))
        if not report.is_finite:
            result = StepResult(norm, True, report.culprits, [])
        else:
            if self.config.max_grad_norm is not None and norm > self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(
                    self._trained.values(), self.config.max_grad_norm, torch.tensor(norm)
                )
            self.optim.step()
            self.version += 1
            result = StepResult(norm, False, [], report.visits)
        self.zero_grads()
        return result

    def _sum_over_ranks(self, gradients: list[Tensor]) -> None:
        self.ranks.sum_replicated(gradients)

    def zero_grads(self) -> None:
        """Forgets everything since the last optimizer step: the gradient, and the witness's record of it."""
        self.optim.zero_grad()
        self.accumulator.clear()

    def weights(self) -> Weights:
        """The current weights, adapters merged, fit for `ModelConfig.engine_config()`."""
        parameters = self.policy.parameters
        return MergedWeights(
            parameters, lambda name: whole(parameters[name]), self.policy.hf_config, self.model_config.lora
        )

    def state_dict(self, optim: bool | None = True) -> dict[str, Any]:
        """Live shards of the trained parameters (under LoRA, only the adapters) and of their optimizer state."""
        state: dict[str, Any] = {"model": {name: parameter.detach() for name, parameter in self._trained.items()}}
        if optim is not False:
            state["optim"] = {"state": optimizer_state(self.optim, self._trained)}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, and drops any accumulated gradient."""
        for name, parameter in self._trained.items():
            copy_into(parameter, state["model"][name])
        if "optim" in state:
            for name, tensors in optimizer_state(self.optim, self._trained).items():
                for key, tensor in tensors.items():
                    copy_into(tensor, state["optim"]["state"][name][key])
        self.version += 1
        self.zero_grads()

    def save_state(self, folder: str | Path) -> None:
        """Writes the weights and the optimizer's state into a new folder, in OLMo-core's sharded format."""
        target = Path(folder, "model_and_optim")
        if any(self.ranks.gather(target.exists(), everyone=True)):
            raise UsageError(f"{folder} already holds a saved state. Give a new folder.")
        checkpoint.save_state_dict(target, self.state_to_save(self.state_dict()))
        if self._control.rank == 0:
            self.write_records(Path(folder))
        write_checksums(Path(folder), self._control)

    def state_to_save(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A `state_dict` as a checkpoint holds it, in which OLMo-core's own train module can load it too."""
        return with_stock_keys(state, self.optim, self._trained, self.model.tie_word_embeddings)

    def write_records(self, folder: Path) -> None:
        """Writes the files that tell what a checkpoint's tensors belong to. One rank calls it."""
        write_model_record(folder, dataclasses.asdict(self.model_config), self._precision)
        self.origin.write(folder)
        if self.prompting is not None:
            write_prompting(folder, self.prompting)

    def load_state(self, folder: str | Path, *, optim: bool = True) -> None:
        """Reads a `save_state` folder or a run's `step{N}` folder, written by any number of ranks."""
        check_saved_shapes(Path(folder), self._trained)
        require_whole(Path(folder), self._control)
        check_base(Path(folder), self.origin)
        if self.model_config.lora is None and self._control.rank == 0:
            warn_of_another_precision(Path(folder), self._precision, "LearnerConfig.precision")
        state = self.state_dict(optim)
        checkpoint.load_state_dict(Path(folder, "model_and_optim"), state)
        self.load_state_dict(state)

    @functools.cached_property
    def _control(self) -> ControlGroup:
        return ControlGroup()

    @property
    def _precision(self) -> str:
        return str(self.policy.dtype).removeprefix("torch.")

    def export(self, folder: str | Path, *, merge: bool = False, chat_template: str | None = None) -> None:
        """Writes a Hugging Face model. Under LoRA it writes a PEFT adapter, unless `merge`."""
        parameters = self.policy.parameters
        export_model(
            self.model_config,
            parameters,
            lambda name: whole(parameters[name]),
            Path(folder),
            merge=merge,
            trained_in=self.policy.dtype,
            chat_template=chat_template,
            prompting=self.prompting,
        )

"""What each rank does for the clients. Every rank runs the same commands, whose arguments are plain values."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from olmo_core.distributed.utils import get_rank
from safetensors import SafetensorError
from safetensors.torch import save_file

from olmo_rl.errors import UsageError
from olmo_rl.learner.shared_base import AdapterLearner, PromptScores, SharedBase
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.peft_folder import base_settings, read_adapter, write_adapter
from olmo_rl.objectives.algorithms.score_centering import score_centering
from olmo_rl.objectives.losses import TokenLoss, resolve_loss
from olmo_rl.serve.checkpoints import OPTIMIZER_FILE
from olmo_rl.store.files import write_error
from olmo_rl.types import Datum, Weights

STABLE_REINFORCE = "stable_reinforce"

Arrays = dict[str, np.ndarray]
PlainDatum = tuple[np.ndarray, Arrays]
"""A `Datum`'s `model_input` and `loss_fn_inputs`."""


class PassResult(NamedTuple):
    logprobs: list[np.ndarray]
    sums: dict[str, float]
    """The loss and its metrics."""


class Worker:
    def __init__(self, base: SharedBase, publish: Callable[[Weights], None] | None) -> None:
        """Only the rank that has the engines can `publish` to them."""
        self._base, self._publish = base, publish
        self._base_settings = base_settings(base.model_config)
        self._learners: dict[str, AdapterLearner] = {}
        self._spoiled: set[str] = set()
        """The models whose gradient has only a part of some call's."""

    def publish_base(self) -> None:
        weights = self._base.weights()
        if self._publish is not None:
            self._publish(weights)
        else:
            for _ in weights.tensors():  # Gathering takes every rank.
                pass

    def create(
        self, model_id: str, lora: dict[str, Any], seed: int, adapter: Arrays | None, optimizer: Arrays | None
    ) -> None:
        learner = AdapterLearner(self._base, LoraConfig(**lora), seed)
        if adapter is not None:
            learner.restore(_tensors(adapter), None if optimizer is None else _tensors(optimizer))
        self._learners[model_id] = learner

    def drop(self, model_id: str) -> None:
        self._learners.pop(model_id, None)
        self._spoiled.discard(model_id)

    def forward(self, model_id: str, data: list[PlainDatum], loss_fn: str, settings: dict[str, float]) -> PassResult:
        learner = self._learners[model_id]
        with learner.installed():
            logprobs = learner.forward([Datum(*datum) for datum in data])  # type: ignore[arg-type]
        token_loss, sums = _token_loss(loss_fn, settings, data), Counter[str]()
        for values, (_, arrays) in zip(logprobs, data, strict=True):
            flat = values.flatten()
            inputs = {name: tensor.flatten() for name, tensor in _tensors(arrays).items()}
            inputs["sequence_ids"] = torch.zeros(len(flat), dtype=torch.int64)
            terms, metrics = token_loss(flat, torch.zeros_like(flat), inputs)
            sums.update({name: float(parts.double().sum()) for name, parts in {"loss": terms, **metrics}.items()})
        return PassResult([values.numpy() for values in logprobs], dict(sums))

    def forward_backward(
        self, model_id: str, data: list[PlainDatum], loss_fn: str, settings: dict[str, float]
    ) -> PassResult:
        learner = self._learners[model_id]
        try:
            with learner.installed():
                result = learner.forward_backward([Datum(*d) for d in data], _token_loss(loss_fn, settings, data))  # type: ignore[arg-type]
        except UsageError:
            raise  # The data were refused before any pass.
        except Exception:
            self._spoiled.add(model_id)
            raise
        return PassResult([values.numpy() for values in result.logprobs], {"loss": result.loss, **result.metrics})

    def optim_step(self, model_id: str, settings: dict[str, Any], max_grad_norm: float | None) -> float:
        """Returns the gradient's norm before clipping."""
        learner = self._learners[model_id]
        consequence = "so the step was not taken. The gradient is cleared, and the weights are as they were."
        if model_id in self._spoiled:
            self._spoiled.remove(model_id)
            learner.zero_grads()
            raise UsageError(f"A forward_backward since the last step failed halfway, {consequence}")
        learner.config = learner.config.replace(max_grad_norm=max_grad_norm)
        result = learner.optim_step(**settings)
        if result.skipped:
            raise UsageError(f"A loss or a gradient since the last step was not finite, {consequence}")
        return result.grad_norm

    def score_prompts(
        self, adapter: Arrays, scale: float, prompts: list[tuple[np.ndarray, int]], top: int
    ) -> list[PromptScores]:
        device = self._base.policy.ranks.device
        with self._base.holding({name: tensor.to(device) for name, tensor in _tensors(adapter).items()}, scale):
            return self._base.score_prompts(prompts, top)

    def write(self, model_id: str, folder: str, with_optimizer: bool) -> None:
        """Every rank holds the whole adapter, so the first writes alone."""
        learner, out = self._learners[model_id], Path(folder)
        optimizer = learner.optimizer_tensors() if with_optimizer else None
        if get_rank() != 0:
            return
        try:
            out.mkdir(parents=True)
            write_adapter(out, learner.adapter_tensors(), learner.lora, self._base_settings)
            if optimizer is not None:
                save_file(optimizer, out / OPTIMIZER_FILE)
        except (OSError, SafetensorError) as error:
            raise write_error(out, error) from error


def read_arrays(folder: Path) -> tuple[Arrays, float]:
    """An adapter as it can pass between ranks, and its scale."""
    tensors, scale = read_adapter(folder)
    return {name: tensor.numpy().copy() for name, tensor in tensors.items()}, scale


def _token_loss(loss_fn: str, settings: dict[str, float], data: list[PlainDatum]) -> TokenLoss:
    if loss_fn == STABLE_REINFORCE:
        return functools.partial(score_centering, width=data[0][1]["target_tokens"].shape[1])
    return resolve_loss(loss_fn, settings)[0]


def _tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}

"""One frozen model in which several adapters take turns, each with a `Learner` of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from olmo_rl.engines.updates.adapters import DOWN, UP
from olmo_rl.errors import UsageError
from olmo_rl.learner.core import Learner
from olmo_rl.learner.optimizer import build_optimizer, optimizer_state
from olmo_rl.learner.origin import origin_of
from olmo_rl.learner.parallel import Ranks
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.learner.weights import MergedWeights, whole
from olmo_rl.nn.architecture import hf_name
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.nn.lora import initial_factor, is_adapted
from olmo_rl.nn.packing import Packing
from olmo_rl.types import Datum, Weights


class PromptScores(NamedTuple):
    """A row for each token of a prompt: that token, and then the likeliest. One that was not scored has zeros."""

    tokens: np.ndarray
    logprobs: np.ndarray


class SharedBase:
    """FSDP shards the model. Adapters may have any rank and come at any time, so each process holds them whole."""

    def __init__(self, config: LearnerSettings, model: ModelConfig) -> None:
        self.model_config, self.origin = model, origin_of(model)
        has_experts = architecture_of(load_hf_config(model.source)).experts is not None
        self.policy = ShardedModel(model, Ranks(config), frozen=True, slots=LoraConfig(mlp=not has_experts))
        slots = self.policy.module.slots
        self._layers = {
            hf_name(f"{layer}.weight", self.policy.hf_config).removesuffix(".weight"): layer for layer in slots
        }
        """OLMo-core's name of each layer that can be adapted, by Hugging Face's."""

    @contextmanager
    def holding(self, adapter: Mapping[str, Tensor], scale: float) -> Iterator[None]:
        """Inside, the model computes with these factors, which are named after Hugging Face's layers."""
        slots = self.policy.module.slots
        for stored, layer in self._layers.items():
            if stored + DOWN in adapter:
                slots[layer].hold((adapter[stored + DOWN], adapter[stored + UP]), scale)
        try:
            yield
        finally:
            for slot in slots.values():
                slot.hold(None)

    @torch.no_grad()
    def score_prompts(self, prompts: Sequence[tuple[np.ndarray, int]], top: int) -> list[PromptScores]:
        """Each prompt has two tokens or more, and comes with the first position to score, which is at least 1."""
        policy, config = self.policy, self.policy.ranks.config
        data = []
        for tokens, first in prompts:
            data.append(Datum(tokens[:-1], {"target_tokens": tokens[1:, None].repeat(1 + top, axis=1)}, first - 1))  # type: ignore[arg-type]
        batch = policy.read(data, 1.0)
        for inputs in batch.inputs:
            inputs["target_tokens"].reshape(-1, 1 + top)[:, 1:] = -np.arange(1, top + 1)
        ids: dict[int, np.ndarray] = {}
        logprobs: dict[int, np.ndarray] = {}
        for work in policy.passes(batch, Packing(config.pack_tokens, share=config.shared_prefix)):
            output = policy.run(work, 1.0, top)
            logprobs |= work.split(output.values)
            ids |= work.split(work.inputs["target_tokens"] if output.tokens is None else output.tokens)
        policy.reshard()
        scores = []
        for tables in zip(policy.collect(batch, ids), policy.collect(batch, logprobs), strict=True):
            with_first_token = (np.pad(table.numpy(), [(1, 0), (0, 0)]) for table in tables)
            scores.append(PromptScores(*with_first_token))
        return scores

    def weights(self) -> Weights:
        """With no adapter."""
        parameters = self.policy.parameters
        return MergedWeights(parameters, lambda name: whole(parameters[name]), self.policy.hf_config, None)


class AdapterLearner(Learner):
    """An adapter with its own gradient and optimizer. Run its passes inside `installed()`.

    With seed 0, it starts as a `Learner` with the same `LoraConfig` does.
    """

    def __init__(self, base: SharedBase, lora: LoraConfig, seed: int = 0) -> None:
        policy = base.policy
        self._base, self.lora = base, lora
        trained: dict[str, Tensor] = {}
        for layer, slot in policy.module.slots.items():
            if is_adapted(layer, lora):
                shapes = {"lora_a": (lora.rank, slot.in_features), "lora_b": (slot.out_features, lora.rank)}
                for factor, shape in shapes.items():
                    name = f"{layer}.{factor}"
                    trained[name] = nn.Parameter(initial_factor(name, shape, seed).to(policy.ranks.device))
        optim = build_optimizer(policy.ranks.config.optim, nn.ParameterList(trained.values()))
        self._set_up(base.model_config.replace(lora=lora), policy, optim, trained, base.origin)
        self._stored_names = {name: hf_name(name, policy.hf_config) for name in trained}

    def installed(self) -> AbstractContextManager[None]:
        factors = {stored: self._trained[name] for name, stored in self._stored_names.items()}
        return self._base.holding(factors, self.lora.alpha / self.lora.rank)

    def adapter_tensors(self) -> dict[str, Tensor]:
        """Live values, by the names of Hugging Face's layers."""
        return {stored: self._trained[name].detach() for name, stored in self._stored_names.items()}

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Live values, named after the adapter's."""
        tensors = {}
        for name, state in optimizer_state(self.optim, self._trained).items():
            for key, tensor in state.items():
                tensors[f"{self._stored_names[name]}.{key}"] = tensor
        return tensors

    def restore(self, adapter: Mapping[str, Tensor], optimizer: Mapping[str, Tensor] | None) -> None:
        pairs = [(self.adapter_tensors(), adapter)]
        if optimizer is not None:
            pairs.append((self.optimizer_tensors(), optimizer))
        for live, saved in pairs:
            if _shapes(live) != _shapes(saved):
                raise UsageError("The checkpoint was saved from another model, or with other LoRA settings.")
            for name, tensor in live.items():
                tensor.copy_(saved[name])

    def _sum_over_ranks(self, gradients: list[Tensor]) -> None:
        if self.ranks.dp_group is not None and gradients:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat)
            for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}

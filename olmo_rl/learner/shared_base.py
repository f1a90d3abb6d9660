"""One frozen model in which several adapters take turns, each with a `Learner` of its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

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
from olmo_rl.types import Weights


class SharedBase:
    """FSDP shards the model. Adapters may have any rank and come at any time, so each process holds them whole."""

    def __init__(self, config: LearnerSettings, model: ModelConfig) -> None:
        self.model_config, self.origin = model, origin_of(model)
        has_experts = architecture_of(load_hf_config(model.source)).experts is not None
        self.policy = ShardedModel(model, Ranks(config), frozen=True, slots=LoraConfig(mlp=not has_experts))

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
        self.lora = lora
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

    @contextmanager
    def installed(self) -> Iterator[None]:
        slots = {name: slot for name, slot in self.model.slots.items() if is_adapted(name, self.lora)}
        for layer, slot in slots.items():
            factors = (self._trained[f"{layer}.lora_a"], self._trained[f"{layer}.lora_b"])
            slot.hold(factors, self.lora.alpha / self.lora.rank)
        try:
            yield
        finally:
            for slot in slots.values():
                slot.hold(None)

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

"""A learner's parameters as the `Weights` that engines and exports take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from olmo_rl.nn.architecture import hf_name
from olmo_rl.nn.config import LoraConfig


class MergedWeights:
    """Whole tensors under their Hugging Face names, with adapters merged in. One exists at a time."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        read: Callable[[str], Tensor],
        hf_config: Any,
        lora: LoraConfig | None,
    ):
        """`parameters` give OLMo-core's names and the shapes, and `read` gives whole values."""
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._read, self._scale = read, 0.0 if lora is None else lora.alpha / lora.rank
        sources = {name: name for name in shapes if ".lora_" not in name}
        if "lm_head.w_out.lora_a" in shapes:
            # An adapter on a tied head makes it differ from the embedding.
            sources.setdefault("lm_head.w_out.weight", "embeddings.weight")
        self._recipes = {}
        for name, source in sources.items():
            layer = name.removesuffix(".weight")
            self._recipes[hf_name(name, hf_config)] = (source, layer if f"{layer}.lora_a" in shapes else None)
        self.shapes = {name: shapes[source] for name, (source, _) in self._recipes.items()}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, (source, adapted) in self._recipes.items():
            tensor = self._read(source)
            if adapted is not None:
                up, down = self._read(f"{adapted}.lora_b"), self._read(f"{adapted}.lora_a")
                tensor = torch.addmm(tensor.float(), up, down, alpha=self._scale)
            yield name, tensor


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, as every rank must. Any other is returned as a view."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

"""A learner's parameters as the `Weights` that engines and exports take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from olmo_rl.engines.updates.adapters import DOWN, UP
from olmo_rl.nn.architecture import hf_parts
from olmo_rl.nn.config import LoraConfig
from olmo_rl.types import Weights


class _Recipe(NamedTuple):
    parts: list[str]
    """The Hugging Face name of the parameter, or of each expert's rows of it."""
    source: str
    adapted: str | None
    """The layer whose adapter is added."""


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
        self._recipes = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, source in sources.items():
            layer, parts = name.removesuffix(".weight"), hf_parts(name, hf_config)
            self._recipes.append(_Recipe(parts, source, layer if f"{layer}.lora_a" in shapes else None))
            self.shapes |= dict.fromkeys(parts, (shapes[source][0] // len(parts), *shapes[source][1:]))
        self._source_shapes = shapes

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor, adapter in self._read_all():
            if adapter is not None:
                tensor = torch.addmm(tensor.float(), *adapter, alpha=self._scale)
            yield name, tensor

    def unmerged(self) -> Weights:
        """The same model, with each adapter as `LAYER.lora_a` and a scaled `LAYER.lora_b` after its layer's weight.

        It gathers exactly what `tensors` does, so each rank may run either.
        """
        shapes: dict[str, tuple[int, ...]] = {}
        for parts, _, adapted in self._recipes:
            shapes |= {name: self.shapes[name] for name in parts}
            if adapted is not None:
                for factor in (DOWN, UP):
                    shapes[parts[0].removesuffix(".weight") + factor] = self._source_shapes[adapted + factor]
        return _OnePass(shapes, self._unmerged_tensors)

    def _unmerged_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor, adapter in self._read_all():
            yield name, tensor
            if adapter is not None:
                up, down = adapter
                yield name.removesuffix(".weight") + DOWN, down
                yield name.removesuffix(".weight") + UP, up * self._scale

    def _read_all(self) -> Iterator[tuple[str, Tensor, tuple[Tensor, Tensor] | None]]:
        for parts, source, adapted in self._recipes:
            tensor = self._read(source)
            adapter = None if adapted is None else (self._read(adapted + UP), self._read(adapted + DOWN))
            for name, part in zip(parts, tensor.chunk(len(parts)), strict=True):
                yield name, part, adapter


class _OnePass(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]
    tensors: Callable[[], Iterator[tuple[str, Tensor]]]


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, as every rank must. Any other is returned as a view."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

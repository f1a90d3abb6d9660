"""A decode step by compiled kernels, for float32 on a CPU. It computes what `Model.logits` does, in fewer operations.

With few rows, torch spends as long between its matrix products as in them, and each product first repacks its weights.
"""

import ctypes
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from olmo_rl.engines.embedded.adapters import HEAD, Adapter, AdapterMix, Factors
from olmo_rl.engines.embedded.cache import PagedCache
from olmo_rl.engines.embedded.kernels import load_kernels
from olmo_rl.engines.embedded.model import Model

LEAST_WEIGHTS = 10_000_000
"""A smaller model gains less in a whole run than compiling costs."""
MOST_POSITIONS = 2**17
"""A row's scores lie on a thread's stack."""


class _Table(NamedTuple):
    """What an adapter adds to one projection. It holds addresses only, and the adapter keeps the memory alive."""

    factors: Tensor
    """A row for each, laid out as `Factors` in kernels.c."""
    total_rank: int


def _table_of(factors: list[Factors]) -> _Table:
    rows = [[down.data_ptr(), up.data_ptr(), len(down), len(up), outputs.start] for down, up, outputs in factors]
    return _Table(torch.tensor(rows, dtype=torch.int64), sum(len(each.down) for each in factors))


class CompiledDecoder:
    """Activations are tensors of (features, rows), with rows padded to whole vectors. See kernels.c."""

    def __init__(self, model: Model, cache: PagedCache, kernels: ctypes.CDLL) -> None:
        self._model, self._cache, self._kernels = model, cache, kernels
        self._architecture = model.architecture
        self._lanes = kernels.lanes()
        self._room = torch.empty(0)
        self._used_rows = 0
        self._tables: WeakKeyDictionary[Adapter, dict[str, _Table]] = WeakKeyDictionary()
        self._adapters: list[tuple[dict[str, _Table], Tensor]] = []
        """Those of the pass under way, each with a mask that has all bits set for its rows."""

    @classmethod
    def if_it_suits(cls, model: Model, cache: PagedCache) -> "CompiledDecoder | None":
        architecture = model.architecture
        suits = (
            model.device.type == "cpu"
            and model.dtype == torch.float32
            and sum(tensor.numel() for tensor in model.tensors.values()) >= LEAST_WEIGHTS
            and architecture.activation == "silu"
            and architecture.norm_style != "one_plus_weight"
            and architecture.embedding_scale is None
            and architecture.experts is None
            and architecture.head_size % 16 == 0
            and all(tensor.shape[-1] % 2 == 0 for tensor in model.tensors.values())
        )
        kernels = load_kernels() if suits else None
        return None if kernels is None else cls(model, cache, kernels)

    def can_take(self, starts: np.ndarray, counts: np.ndarray) -> bool:
        """A pass in which each sequence adds `counts` tokens after its first `starts`."""
        # An adapter that came with the weights has not been padded to a rank that suits the kernels.
        return bool((counts == 1).all() and starts.max() < MOST_POSITIONS) and not self._model.adapter.factors

    def logits(self, tokens: np.ndarray, positions: np.ndarray, tables: np.ndarray, adapters: AdapterMix) -> Tensor:
        """Caches the key and value of each row's token, at its position in its pages, and returns each row's logits."""
        model, norms = self._model, self._architecture.norms
        used_rows = self._used_rows = len(tokens)
        padding = -used_rows % self._lanes
        tables = np.ascontiguousarray(tables, np.int32)
        positions = np.ascontiguousarray(positions, np.int64)

        self._adapters = []
        for adapter, has_it in adapters.members:
            mask = np.zeros(used_rows + padding, np.int32)
            mask[:used_rows] = -1 if has_it is None else np.where(has_it, -1, 0)
            if adapter not in self._tables:
                self._tables[adapter] = {name: _table_of(factors) for name, factors in adapter.factors.items()}
            self._adapters.append((self._tables[adapter], torch.from_numpy(mask)))

        padded_positions = torch.from_numpy(np.pad(positions, (0, padding)))
        turns = {}
        for kind, (speeds, scale) in model.ropes.items():
            angles = speeds[:, None] * padded_positions
            turns[kind] = (angles.cos() * scale, angles.sin() * scale)

        x = model.embedding[torch.from_numpy(np.pad(tokens, (0, padding)))].T.contiguous()
        mixed = x.new_zeros(model.heads * model.head_size, x.shape[1])
        for index, layer in enumerate(model.layers):
            qkv = self._project(index, "qkv", self._block_norm(x, layer, norms.before_attention))
            self._prepare_queries_and_keys(qkv, layer, *turns[model.kinds[index]])
            self._attend(index, qkv, tables, positions, out=mixed)
            x += self._block_norm(self._project(index, "self_attn.o_proj", mixed), layer, norms.after_attention)
            update = self._feed_forward(index, self._block_norm(x, layer, norms.before_mlp))
            x += self._block_norm(update, layer, norms.after_mlp)

        self._norm(x, model.tensors["model.norm.weight"], out=x)
        by_token = self._adapted(self._product(model.head, None, x), x, HEAD)
        logits = x.new_empty(used_rows, len(by_token))
        self._kernels.transpose(by_token.data_ptr(), logits.data_ptr(), len(by_token), used_rows, x.shape[1])
        self._adapters = []
        return logits

    def _prepare_queries_and_keys(self, qkv: Tensor, layer: dict[str, Any], cos: Tensor, sin: Tensor) -> None:
        model = self._model
        if "self_attn.q_norm.weight" in layer:
            queries, keys, _ = qkv.split([n * model.head_size for n in (model.heads, model.key_heads, model.key_heads)])
            self._norm(queries, layer["self_attn.q_norm.weight"], out=queries)
            self._norm(keys, layer["self_attn.k_norm.weight"], out=keys)
        self._kernels.rotate(qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), model.heads + model.key_heads, *cos.shape)

    def _attend(self, index: int, qkv: Tensor, tables: np.ndarray, positions: np.ndarray, out: Tensor) -> None:
        model, cache = self._model, self._cache
        used_rows, table_width = tables.shape
        self._kernels.attend(
            qkv.data_ptr(),
            out.data_ptr(),
            cache.keys[index].data_ptr(),
            cache.values[index].data_ptr(),
            tables.ctypes.data,
            positions.ctypes.data,
            table_width,
            used_rows,
            qkv.shape[1],
            model.heads,
            model.key_heads,
            model.head_size,
            model.windows[index] or MOST_POSITIONS,
            self._architecture.attention_scale,
        )

    def _feed_forward(self, index: int, x: Tensor) -> Tensor:
        gate, up = self._project(index, "gate_up", x).chunk(2)
        self._kernels.gate(gate.data_ptr(), up.data_ptr(), gate.numel())
        return self._project(index, "mlp.down_proj", gate)

    def _project(self, index: int, name: str, x: Tensor) -> Tensor:
        layer = self._model.layers[index]
        product = self._product(layer[f"{name}.weight"], layer.get(f"{name}.bias"), x)
        return self._adapted(product, x, f"{index}.{name}")

    def _adapted(self, product: Tensor, x: Tensor, projection: str) -> Tensor:
        inputs, rows = x.shape
        for tables, mask in self._adapters:
            if projection in tables:
                table, total_rank = tables[projection]
                room = self._room_for(total_rank * rows)
                pointers = (table.data_ptr(), mask.data_ptr(), x.data_ptr(), room, product.data_ptr())
                self._kernels.add_adapter(*pointers, table.shape[0], inputs, rows)
        return product

    def _room_for(self, count: int) -> int:
        """The address of scratch memory for that many numbers, until the next call."""
        if self._room.numel() < count:
            self._room = torch.empty(count)
        return self._room.data_ptr()

    def _product(self, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        (outputs, inputs), rows = weight.shape, x.shape[1]
        out = x.new_empty(outputs, rows)
        bias_pointer = None if bias is None else bias.data_ptr()
        pointers = (weight.data_ptr(), bias_pointer, x.data_ptr(), self._room_for(x.numel()), out.data_ptr())
        self._kernels.product(*pointers, outputs, inputs, self._used_rows, rows)
        return out

    def _block_norm(self, x: Tensor, layer: dict[str, Any], name: str | None) -> Tensor:
        return x if name is None else self._norm(x, layer[f"{name}.weight"], out=torch.empty_like(x))

    def _norm(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        """Of each run of features that is as long as `weight`: all of them, or one head's."""
        features, rows = x.shape
        eps = self._architecture.norm_eps
        self._kernels.rms_norm(x.data_ptr(), weight.data_ptr(), out.data_ptr(), features, weight.numel(), rows, eps)
        return out

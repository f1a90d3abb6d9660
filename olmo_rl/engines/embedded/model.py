"""The forward pass of every model family, for inference only, with fused projections."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_rl.engines.embedded.adapters import HEAD, Adapter, AdapterMix, Factors
from olmo_rl.engines.embedded.attention import Attention
from olmo_rl.engines.updates.adapters import DOWN, UP
from olmo_rl.nn.experts import mix, route
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.precision import float32_product

FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
}
PROJECTIONS = {**FUSED, "self_attn.o_proj": ("self_attn.o_proj",), "mlp.down_proj": ("mlp.down_proj",)}
EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
RANK_MULTIPLE = 8
"""The compiled kernels compute this many outputs at a time."""
ROTATED = (".q_proj.", ".k_proj.", ".q_norm.", ".k_norm.")


class Model:
    """Owns one copy of the weights, which `load` overwrites in place."""

    def __init__(self, hf_config: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.architecture = model = architecture_of(hf_config)
        shapes = model.shapes()
        self.dtype, self.device = dtype, device
        self.heads, self.key_heads, self.head_size = model.heads, model.key_heads, model.head_size
        self.float32_head = getattr(hf_config, "head_dtype", None) == "float32" and dtype != torch.float32
        self.routes: list[Tensor] | None = [] if getattr(hf_config, "return_routes", False) else None
        """Under routing replay: for each layer, the experts of the last pass's `wanted` tokens."""
        self.kinds = model.layer_types
        self.windows = [model.window(kind) for kind in self.kinds]
        self.ropes = {}
        for kind in set(self.kinds):
            speeds, scale = model.rope_frequencies(kind)
            self.ropes[kind] = (speeds.to(device), torch.tensor(scale, dtype=torch.float32, device=device))

        self.tensors: dict[str, Tensor] = {}
        """By Hugging Face name. The parts of a fused projection are views of it, and experts are views of a stack."""
        self.layers: list[dict[str, Any]] = [{} for _ in self.kinds]
        for index, layer in enumerate(self.layers):
            for fused, parts in FUSED.items():
                for kind in ("weight", "bias"):
                    names = [f"model.layers.{index}.{part}.{kind}" for part in parts]
                    if names[0] in shapes:
                        rows = [shapes[name][0] for name in names]
                        layer[f"{fused}.{kind}"] = self._empty((sum(rows), *shapes[names[0]][1:]))
                        self.tensors.update(zip(names, layer[f"{fused}.{kind}"].split(rows), strict=True))
            if model.experts is not None:
                for part in EXPERT_PARTS:
                    names = [f"model.layers.{index}.mlp.experts.{n}.{part}.weight" for n in range(model.experts.count)]
                    layer[part] = self._empty((len(names), *shapes[names[0]]))
                    self.tensors.update(zip(names, layer[part], strict=True))
        for name, shape in shapes.items():
            if name not in self.tensors:
                self.tensors[name] = self._empty(shape)
                if name.startswith("model.layers."):
                    _, _, number, rest = name.split(".", 3)
                    self.layers[int(number)][rest] = self.tensors[name]
        self.embedding = self.tensors["model.embed_tokens.weight"]
        self.head = self.tensors.get("lm_head.weight", self.embedding)
        self.adapter = Adapter({})
        """The one that came with the weights, if any did."""

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def expect(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Before an update: makes room for the adapters that it has, and drops any others."""
        wanted = {name: tuple(shape) for name, shape in shapes.items() if name.endswith((DOWN, UP))}
        held = {name: tuple(tensor.shape) for name, tensor in self.tensors.items() if name.endswith((DOWN, UP))}
        if wanted == held:
            return
        for name in held:
            del self.tensors[name]
        self.tensors |= {name: self._empty(shape) for name, shape in wanted.items()}
        self.adapter = self._arranged(self.tensors)

    def adapter_from(self, given: Mapping[str, Tensor], scale: float) -> Adapter:
        """A copy of an adapter in Hugging Face's layout, for the requests that ask for it. Any thread may call it."""
        tensors = {}
        for name, tensor in given.items():
            missing = -tensor.shape[0 if name.endswith(DOWN) else 1] % RANK_MULTIPLE
            tensor = F.pad(tensor, (0, 0, 0, missing)) if name.endswith(DOWN) else F.pad(tensor * scale, (0, missing))
            tensors[name] = self._empty(tuple(tensor.shape))
            stored, tensor = self._aligned(name, tensors[name], tensor)
            stored.copy_(tensor)
        return self._arranged(tensors)

    def _arranged(self, tensors: Mapping[str, Tensor]) -> Adapter:
        """The adapter among these tensors, by the projections that we compute."""
        factors: dict[str, list[Factors]] = {}
        if HEAD + DOWN in tensors:
            factors[HEAD] = [Factors(tensors[HEAD + DOWN], tensors[HEAD + UP], slice(0, len(self.head)))]
        for index in range(len(self.layers)):
            for projection, parts in PROJECTIONS.items():
                start = 0
                for part in parts:
                    name = f"model.layers.{index}.{part}"
                    outputs = slice(start, start + len(self.tensors.get(f"{name}.weight", ())))
                    start = outputs.stop
                    if name + DOWN in tensors:
                        found = Factors(tensors[name + DOWN], tensors[name + UP], outputs)
                        factors.setdefault(f"{index}.{projection}", []).append(found)
        return Adapter(factors)

    def load(self, name: str, tensor: Tensor) -> None:
        stored, given = self._aligned(name, self.tensors[name], tensor.detach())
        stored.copy_(given)

    def read(self, name: str, into: Tensor) -> None:
        """The opposite of `load`."""
        stored, wanted = self._aligned(name, self.tensors[name], into)
        wanted.copy_(stored)

    def _aligned(self, name: str, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Views of our tensor and of one in Hugging Face's layout, in which the same value has the same place."""
        if name.endswith(DOWN) or not any(part in name for part in ROTATED):
            return ours, theirs
        # RoPE turns features i and i + half together. Stored side by side they are one complex number, and the
        # product of a query and a key does not depend on the order of their features.
        half = self.head_size // 2
        return ours.unflatten(0, (-1, half, 2)).transpose(1, 2), theirs.unflatten(0, (-1, 2, half))

    def logits(self, tokens: Tensor, attention: Attention, indices: np.ndarray, adapters: AdapterMix) -> Tensor:
        """Caches the keys and values of all `tokens`, and returns float32 logits at the ascending `indices`."""
        wanted = torch.from_numpy(indices).to(self.device)
        positions = torch.from_numpy(attention.positions).to(self.device)[:, None, None]
        turns = {kind: torch.polar(scale, positions * speeds) for kind, (speeds, scale) in self.ropes.items()}
        norms, x = self.architecture.norms, self.embedding[tokens]
        if self.architecture.embedding_scale is not None:
            x *= torch.tensor(self.architecture.embedding_scale, dtype=x.dtype)
        if _weights_first(x):
            x = _padded(x).T.contiguous().T
        wanted_rows: Tensor | slice = wanted
        for index, layer in enumerate(self.layers):
            inputs = self._block_norm(x, layer, norms.before_attention)
            turn = turns[self.kinds[index]]
            mixed = attention(index, *self._qkv(index, inputs, turn, adapters), self.windows[index])
            if layer is self.layers[-1] and len(wanted) < len(tokens):
                x, mixed = _padded(x[wanted]), mixed[wanted]
                wanted_rows, adapters = slice(len(wanted)), adapters.narrowed(indices)
            update = self._project(index, "self_attn.o_proj", _padded(mixed), adapters)
            x += self._block_norm(update, layer, norms.after_attention)
            inputs = self._block_norm(x, layer, norms.before_mlp)
            if self.architecture.experts is None:
                update = self._feed_forward(index, inputs, adapters)
            else:
                routing = route(F.linear(inputs, layer["mlp.gate.weight"]), self.architecture.experts)
                update = mix(inputs.contiguous(), routing, *(layer[part] for part in EXPERT_PARTS))
                if self.routes is not None:
                    self.routes[index:] = [routing.experts[wanted_rows]]
            x += self._block_norm(update, layer, norms.after_mlp)
        x = self._norm(x, self.tensors["model.norm.weight"])
        if self.float32_head:
            x = x[: len(wanted)]
            logits = float32_product(x, self.head, on_gpu=x.is_cuda)
            for factors, owned in adapters.factors_of(HEAD):
                rows = slice(None) if owned is None else owned
                logits[rows] += float32_product(F.linear(x[rows], factors.down), factors.up, on_gpu=x.is_cuda)
            return logits
        return _adapted(_linear(x, self.head), x, HEAD, adapters)[: len(wanted)].contiguous().float()

    def _qkv(self, index: int, x: Tensor, turn: Tensor, adapters: AdapterMix) -> tuple[Tensor, Tensor, Tensor]:
        layer = self.layers[index]
        qkv = self._project(index, "qkv", x, adapters)[: len(turn)].contiguous().view(len(turn), -1, self.head_size)
        queries, keys, values = qkv.split_with_sizes([self.heads, self.key_heads, self.key_heads], 1)
        if "self_attn.q_norm.weight" in layer:
            for part, weight in (queries, layer["self_attn.q_norm.weight"]), (keys, layer["self_attn.k_norm.weight"]):
                # Qwen3 normalises each head, OLMo all of them together.
                part = part.view(len(turn), -1, len(weight))
                part.copy_(self._norm(part, weight))
        both = qkv[:, : self.heads + self.key_heads]
        exact = both.float()
        torch.view_as_complex(exact.unflatten(2, (-1, 2))).mul_(turn)
        if exact is not both:
            both.copy_(exact)
        if self.architecture.attention_scale != self.head_size**-0.5:  # Which is what `Attention` applies.
            queries *= self.architecture.attention_scale * self.head_size**0.5
        return queries, keys, values

    def _feed_forward(self, index: int, x: Tensor, adapters: AdapterMix) -> Tensor:
        gate, up = self._project(index, "gate_up", x, adapters).chunk(2, 1)
        if self.architecture.activation == "silu":
            gate = F.silu(gate, inplace=True)
        else:
            gate = F.gelu(gate, approximate="tanh")
        return self._project(index, "mlp.down_proj", gate.mul_(up), adapters)

    def _project(self, index: int, name: str, x: Tensor, adapters: AdapterMix) -> Tensor:
        layer = self.layers[index]
        product = _linear(x, layer[f"{name}.weight"], layer.get(f"{name}.bias"))
        return _adapted(product, x, f"{index}.{name}", adapters)

    def _block_norm(self, x: Tensor, layer: dict[str, Any], name: str | None) -> Tensor:
        return x if name is None else self._norm(x, layer[f"{name}.weight"])

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        eps = self.architecture.norm_eps
        if self.architecture.norm_style == "one_plus_weight":
            # In bfloat16, the sum would lose most of the weight.
            return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)
        if not _weights_first(x):
            return F.rms_norm(x, weight.shape, weight, eps)
        # Spelled out, it keeps the memory layout of x.
        return (x * (x * x).sum(-1, keepdim=True).div_(len(weight)).add_(eps).rsqrt_()).mul_(weight)


def _weights_first(x: Tensor) -> bool:
    """Whether to compute `(W @ x.T).T`: MKL is then much faster for the few rows of a decode step."""
    return x.is_cpu and x.dtype is torch.float32


def _padded(x: Tensor) -> Tensor:
    """With rows of zeros, up to a count that suits MKL's kernels: 31 rows take twice as long as 32."""
    missing = -len(x) % (8 if len(x) > 4 else 4)
    return F.pad(x, (0, 0, 0, missing)) if missing and len(x) > 2 and _weights_first(x) else x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _weights_first(x):
        return F.linear(x, weight, bias)
    product = torch.mm(weight, (x.contiguous() if len(x) < 16 else x).T).T
    return product if bias is None else product.add_(bias)


def _adapted(product: Tensor, x: Tensor, projection: str, adapters: AdapterMix) -> Tensor:
    for factors, owned in adapters.factors_of(projection):
        if owned is None:
            product[:, factors.outputs] += _linear(_linear(x, factors.down), factors.up)
        else:
            product[:, factors.outputs].index_add_(0, owned, F.linear(F.linear(x[owned], factors.down), factors.up))
    return product

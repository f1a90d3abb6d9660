"""The forward pass of Llama, Qwen2, Qwen3, OLMo 2 and OLMo 3, for inference only, with fused projections."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from olmo_rl.engines.checks import expected_shapes, head_size
from olmo_rl.engines.embedded.attention import Attention
from olmo_rl.errors import UsageError
from olmo_rl.nn.families import FAMILIES

FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
}
ROTATED = (".q_proj.", ".k_proj.", ".q_norm.", ".k_norm.")


class Model:
    """Owns one copy of the weights, which `load` overwrites in place."""

    def __init__(self, hf_config: Any, dtype: torch.dtype, device: torch.device) -> None:
        shapes = expected_shapes(hf_config)
        if hf_config.hidden_act != "silu":
            raise UsageError(f"The activation '{hf_config.hidden_act}' is not supported: use a model with 'silu'.")
        self.dtype, self.device, self.eps = dtype, device, hf_config.rms_norm_eps
        self.heads, self.key_heads = hf_config.num_attention_heads, hf_config.num_key_value_heads
        self.head_size = head_size(hf_config)
        self.norms_outputs = FAMILIES[hf_config.model_type].norms_outputs
        self.kinds = getattr(hf_config, "layer_types", None) or ["full_attention"] * hf_config.num_hidden_layers
        self.windows = [hf_config.sliding_window if kind == "sliding_attention" else None for kind in self.kinds]
        self.ropes = {kind: _rope(hf_config, kind, device) for kind in set(self.kinds)}

        self.tensors: dict[str, Tensor] = {}
        """By Hugging Face name. The parts of a fused projection are views of it."""
        self.layers: list[dict[str, Tensor]] = [{} for _ in self.kinds]
        for index, layer in enumerate(self.layers):
            for fused, parts in FUSED.items():
                for kind in ("weight", "bias"):
                    names = [f"model.layers.{index}.{part}.{kind}" for part in parts]
                    if names[0] in shapes:
                        rows = [shapes[name][0] for name in names]
                        layer[f"{fused}.{kind}"] = self._empty((sum(rows), *shapes[names[0]][1:]))
                        self.tensors.update(zip(names, layer[f"{fused}.{kind}"].split(rows), strict=True))
        for name, shape in shapes.items():
            if name not in self.tensors:
                self.tensors[name] = self._empty(shape)
                if name.startswith("model.layers."):
                    _, _, number, rest = name.split(".", 3)
                    self.layers[int(number)][rest] = self.tensors[name]
        self.embedding = self.tensors["model.embed_tokens.weight"]
        self.head = self.tensors.get("lm_head.weight", self.embedding)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def load(self, name: str, tensor: Tensor) -> None:
        target, tensor = self.tensors[name], tensor.detach()
        if any(part in name for part in ROTATED):
            # RoPE turns features i and i + half together. Stored side by side they are one complex number, and the
            # product of a query and a key does not depend on the order of their features.
            target = target.unflatten(0, (-1, self.head_size // 2, 2)).transpose(1, 2)
            tensor = tensor.unflatten(0, (-1, 2, self.head_size // 2))
        target.copy_(tensor)

    def logits(self, tokens: Tensor, attention: Attention, wanted: Tensor) -> Tensor:
        """Caches the keys and values of all `tokens`, and returns float32 logits at the `wanted` indices."""
        positions = torch.from_numpy(attention.positions).to(self.device)[:, None, None]
        turns = {kind: torch.polar(scale, positions * speeds) for kind, (speeds, scale) in self.ropes.items()}
        x = self.embedding[tokens]
        if _weights_first(x):
            x = _padded(x).T.contiguous().T
        for index, layer in enumerate(self.layers):
            inputs = x if self.norms_outputs else self._norm(x, layer["input_layernorm.weight"])
            mixed = attention(index, *self._qkv(layer, inputs, turns[self.kinds[index]]), self.windows[index])
            if layer is self.layers[-1] and len(wanted) < len(tokens):
                x, mixed = _padded(x[wanted]), mixed[wanted]
            update = _project(layer, "self_attn.o_proj", _padded(mixed))
            if self.norms_outputs:
                x += self._norm(update, layer["post_attention_layernorm.weight"])
                x += self._norm(_feed_forward(layer, x), layer["post_feedforward_layernorm.weight"])
            else:
                x += update
                x += _feed_forward(layer, self._norm(x, layer["post_attention_layernorm.weight"]))
        return _linear(self._norm(x, self.tensors["model.norm.weight"]), self.head)[: len(wanted)].contiguous().float()

    def _qkv(self, layer: dict[str, Tensor], x: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = _project(layer, "qkv", x)[: len(turn)].contiguous().view(len(turn), -1, self.head_size)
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
        return queries, keys, values

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if not _weights_first(x):
            return F.rms_norm(x, weight.shape, weight, self.eps)
        # Spelled out, it keeps the memory layout of x.
        return (x * (x * x).sum(-1, keepdim=True).div_(len(weight)).add_(self.eps).rsqrt_()).mul_(weight)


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


def _project(layer: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
    return _linear(x, layer[f"{name}.weight"], layer.get(f"{name}.bias"))


def _feed_forward(layer: dict[str, Tensor], x: Tensor) -> Tensor:
    gate, up = _project(layer, "gate_up", x).chunk(2, 1)
    return _project(layer, "mlp.down_proj", F.silu(gate, inplace=True).mul_(up))


def _rope(hf_config: Any, kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The angle that each pair of features turns by a position, and the factor that scales it."""
    per_kind = kind in hf_config.rope_parameters
    parameters = hf_config.rope_parameters[kind] if per_kind else hf_config.rope_parameters
    rope_type, size = parameters["rope_type"], head_size(hf_config)
    if rope_type == "default":
        speeds, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    elif rope_type in ("linear", "llama3", "yarn"):
        speeds, scale = ROPE_INIT_FUNCTIONS[rope_type](hf_config, layer_type=kind if per_kind else None)
    else:
        raise UsageError(f"RoPE scaling '{rope_type}' is not supported. Choose from: default, linear, llama3, yarn.")
    return speeds.to(device), torch.tensor(scale, dtype=torch.float32, device=device)

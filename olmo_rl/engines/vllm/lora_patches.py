"""Two changes to vLLM's LoRA, made inside its workers, without which a request could get the wrong model."""

from typing import Any

import torch
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

_load_lora_model = LoRAModelRunnerMixin.load_lora_model
_shrink = lora_ops.bgmv_shrink


def patch_lora() -> None:
    LoRAModelRunnerMixin.load_lora_model = _load_with_an_adapted_head
    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = _shrink_only_adapted_rows


def _load_with_an_adapted_head(runner: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """vLLM can adapt any model's head, but only some models list theirs. Olmo, Qwen2 and Gemma do not."""
    model.embedding_modules = {**getattr(model, "embedding_modules", {}), "lm_head": "output_embeddings"}
    return _load_lora_model(runner, model, *arguments, **options)


def _shrink_only_adapted_rows(
    inputs: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, slots: torch.Tensor, scaling: float = 1.0
) -> None:
    """A row with no adapter has the slot -1. vLLM's CPU code takes that for an index, and so for the last adapter."""
    _shrink(inputs, weights, out, slots, scaling)
    out[slots < 0] = 0

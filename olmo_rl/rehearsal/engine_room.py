"""How much cache an engine's GPU has room for, against the sequences that a run keeps in flight. It is arithmetic."""

import bisect
import math
from dataclasses import dataclass

from olmo_rl.nn.families.base import Architecture
from olmo_rl.run.config import RunConfig

GIB = 2**30
ENGINE_OVERHEAD = 4 * GIB
"""An allowance for an engine's CUDA context, graphs, activations and logits, and a bucket of arriving weights."""


@dataclass(frozen=True)
class EngineRoom:
    """Of one GPU of one engine, in bytes."""

    allowed: float
    weights: float
    sequence: float
    """The cache of one sequence of the greatest length."""
    longest: int
    in_flight: int
    """The most sequences that the engine is given at once."""
    tokens_each: int
    """How long those can all grow before the cache is full."""

    @property
    def cache(self) -> float:
        return max(0.0, self.allowed - self.weights - ENGINE_OVERHEAD)

    @property
    def longest_sequences(self) -> int:
        """How many of them fit."""
        return int(self.cache // self.sequence)


def engine_room(config: RunConfig, model: Architecture, *, shares_gpu: bool) -> EngineRoom:
    loader, engine = config.data_loader, config.data_loader.engine
    longest = config.dataset.max_prompt_tokens + max(loader.max_tokens, config.eval.max_tokens or 0)
    item_bytes = 4 if engine.precision == "float32" else 2
    parameters = sum(math.prod(shape) for shape in model.shapes().values())
    if model.tied and config.model.lora is not None and config.model.lora.unembedding:
        parameters += model.vocab_size * model.width
    weights = item_bytes * parameters / engine.tensor_parallel
    allowed = engine.memory_share(shares_gpu) * config.launch.gpu_gib * GIB
    # With more GPUs than key heads, vLLM copies the heads.
    layer_bytes = 2 * item_bytes * model.head_size * max(1, model.key_heads // engine.tensor_parallel)

    def cache_of(tokens: int) -> float:
        """vLLM frees what has left a layer's window. The embedded engine keeps it."""
        windows = [model.window(kind) if engine.kind == "vllm" else None for kind in model.layer_types]
        return layer_bytes * sum(min(tokens, window or tokens) for window in windows)

    samples = (loader.max_staleness + 1) * loader.prompts_per_step * loader.samples_per_prompt
    in_flight = min(engine.max_sequences, math.ceil(samples / engine.count))
    room_each = (allowed - weights - ENGINE_OVERHEAD) / in_flight
    tokens_each = bisect.bisect_right(range(1, longest + 1), room_each, key=cache_of)
    return EngineRoom(allowed, weights, cache_of(longest), longest, in_flight, tokens_each)

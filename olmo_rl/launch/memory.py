"""Each GPU's peak memory, by arithmetic on the model's sizes. It has not been compared with a real GPU."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from olmo_core.nn.attention import AttentionBackendName, AttentionConfig
from olmo_core.nn.transformer import TransformerConfig

from olmo_rl.errors import UsageError
from olmo_rl.launch.layout import Layout, learner_of, shard_count
from olmo_rl.nn.architecture import transformer_config
from olmo_rl.nn.hub import hub_name, load_hf_config
from olmo_rl.nn.logprobs import CHUNK_LOGITS
from olmo_rl.nn.presets import PUBLISHED
from olmo_rl.run.config import BaseRunConfig, RunConfig

GIB = 2**30
OVERHEAD = 2 * GIB
"""A process's CUDA context, communication buffers and allocator slack."""
_VOCABULARIES = {"qwen3": 151936, "olmo2": 100352, "olmo3": 100278, "llama2": 32000, "llama3": 128256}


@dataclass(frozen=True)
class Need:
    """One kind of GPU: its parts, and the room that there is for them, in bytes."""

    holder: str
    parts: dict[str, float]
    room: float
    advice: str

    @property
    def fits(self) -> bool:
        return sum(self.parts.values()) <= self.room

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items())
        return f"{self.holder}: about {sum(self.parts.values()) / GIB:.0f} of {self.room / GIB:.0f} GiB ({parts})"


def model_sizes(name: str, *, download: bool) -> TransformerConfig | None:
    """From a preset, the disk or, if allowed, the hub. None if the model's config is out of reach."""
    repository = hub_name(name)
    for preset, published in PUBLISHED.items():
        if published == repository:
            vocabulary = _VOCABULARIES[preset.partition("_")[0]]
            return getattr(TransformerConfig, preset)(vocabulary, attn_backend=AttentionBackendName.torch)
    if repository and not download:
        cached = try_to_load_from_cache(repository, "config.json")
        return transformer_config(load_hf_config(str(Path(cached).parent))) if isinstance(cached, str) else None
    if name.startswith("/") and not Path(name).exists():
        return None  # It is on a mount that only the job has.
    try:
        return transformer_config(load_hf_config(name))
    except UsageError as error:
        if repository and error.__cause__:
            return None  # The job may have a token for it that this machine lacks.
        raise


def estimate(config: BaseRunConfig, layout: Layout, model: TransformerConfig) -> list[Need]:
    room = config.launch.gpu_gib * GIB
    if not isinstance(config, RunConfig):
        return [_learner(config, layout, model, 0, room)]
    longest = config.dataset.max_prompt_tokens + config.data_loader.max_tokens
    learner, engine = _learner(config, layout, model, longest, room), config.data_loader.engine
    size = 4 if engine.precision == "float32" else 2
    longest = max(longest, config.dataset.max_prompt_tokens + (config.eval.max_tokens or 0))
    parts = {
        "weights": size * model.num_params / engine.tensor_parallel,
        "cache of one sequence": size * model.n_layers * _widths(model)[1] * longest / engine.tensor_parallel,
        "overhead": OVERHEAD,
    }
    share = engine.gpu_memory or (0.9 if layout.engine_gpus else 0.4)
    advice = "Raise data_loader.engine.tensor_parallel or gpu_memory, or lower data_loader.max_tokens."
    if not layout.engine_gpus:
        learner.parts["engine"] = share * room if engine.kind == "vllm" else sum(parts.values())
    return [learner, Need("Each engine's GPU, at least", parts, share * room, advice)]


def _widths(model: TransformerConfig) -> tuple[int, int, int]:
    """Of a token's query, of its key and value together, and of the feed-forward layer."""
    block = next(iter(model.block.values())) if isinstance(model.block, dict) else model.block
    attention = block.sequence_mixer
    assert isinstance(attention, AttentionConfig) and block.feed_forward is not None
    head = attention.head_dim or model.d_model // attention.n_heads
    key_heads = attention.n_kv_heads or attention.n_heads
    return attention.n_heads * head, 2 * key_heads * head, block.feed_forward.hidden_size


def _learner(config: BaseRunConfig, layout: Layout, model: TransformerConfig, longest: int, room: float) -> Need:
    learner, lora = learner_of(config), config.model.lora
    query, key_value, hidden = _widths(model)
    shards, tokens = shard_count(learner, layout.learners), max(learner.pack_tokens, longest)
    size = 4 if "float32" in (learner.precision, learner.dp_config and learner.dp_config.param_dtype) else 2
    adapters = lora and lora.rank * model.n_layers * (7 * model.d_model + 2 * query + key_value + 3 * hidden)
    embeddings = model.vocab_size * model.d_model

    # A block keeps the inputs and outputs of its norms, of attention and of the gated feed-forward layer.
    block = size * tokens * (6 * model.d_model + 3 * query + 2 * key_value + 4 * hidden) / learner.tp_degree
    kept = 1.0
    if (checkpointing := learner.ac_config) is not None:
        budget, interval = checkpointing.activation_memory_budget, checkpointing.block_interval
        kept = 0.0 if checkpointing.mode == "full" else 1 - 1 / interval if interval else budget or 0.5
    # FSDP holds the embedding and two blocks whole, with float32 gradients; unsharded, the whole model is cast.
    whole = embeddings + 2 * model.num_non_embedding_params / model.n_layers
    parts = {
        "weights": 4 * model.num_params / shards,
        "gradients and Adam": 12 * (adapters or model.num_params) / shards,
        "working weights": (size + 4) * whole if shards > 1 else (4 - size) * model.num_params,
        "activations": block + model.n_layers * (kept * block + size * tokens * model.d_model),
        "logits": 12 * min(CHUNK_LOGITS["cuda"], tokens * model.vocab_size),
        "overhead": OVERHEAD,
    }
    if isinstance(config, RunConfig) and config.train_module.loss.kl_weight and lora is None:
        parts["reference"] = parts["weights"]
    advice = "Raise launch.learners, lower train_module.pack_tokens, or set train_module.ac_config or --lora-rank."
    return Need("Each learner's GPU", parts, room, advice)

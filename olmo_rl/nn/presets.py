"""OLMo-core's preset names, as models: published weights where they exist, and random ones for the small sizes."""

from typing import Any

from olmo_rl.nn.tiny import TOKEN_IDS, VOCAB_SIZE

PUBLISHED = {
    "olmo2_1B_v2": "allenai/OLMo-2-0425-1B",
    "olmo2_7B": "allenai/OLMo-2-1124-7B",
    "olmo2_13B": "allenai/OLMo-2-1124-13B",
    "olmo2_32B": "allenai/OLMo-2-0325-32B",
    "olmo3_7B": "allenai/Olmo-3-1025-7B",
    "olmo3_32B": "allenai/Olmo-3-1125-32B",
    "qwen3_0_6B": "Qwen/Qwen3-0.6B-Base",
    "qwen3_1_7B": "Qwen/Qwen3-1.7B-Base",
    "qwen3_4B": "Qwen/Qwen3-4B-Base",
    "qwen3_8B": "Qwen/Qwen3-8B-Base",
    "qwen3_14B": "Qwen/Qwen3-14B-Base",
    "qwen3_32B": "Qwen/Qwen3-32B",
    "llama2_7B": "meta-llama/Llama-2-7b-hf",
    "llama2_13B": "meta-llama/Llama-2-13b-hf",
    "llama2_70B": "meta-llama/Llama-2-70b-hf",
    "llama3_1B": "meta-llama/Llama-3.2-1B",
    "llama3_8B": "meta-llama/Llama-3.1-8B",
    "llama3_70B": "meta-llama/Llama-3.1-70B",
    "llama3_405B": "meta-llama/Llama-3.1-405B",
}
RANDOM = tuple(f"olmo{family}_{size}M" for family in (2, 3) for size in (1, 14, 30, 60, 100, 190, 370, 600, 760))


def preset_name(name: str) -> str | None:
    """OLMo-core's spelling of a preset that is given in any letter case."""
    return next((preset for preset in (*PUBLISHED, *RANDOM) if preset.lower() == name.lower()), None)


def random_preset_config(preset: str) -> Any:
    """The transformers config of one of `RANDOM`, over the tiny models' byte vocabulary."""
    from olmo_core.nn.attention import AttentionBackendName
    from olmo_core.nn.hf import get_hf_config
    from olmo_core.nn.transformer import TransformerConfig

    config = getattr(TransformerConfig, preset)(VOCAB_SIZE, attn_backend=AttentionBackendName.torch)
    model = config.build(init_device="meta")
    hf_config = get_hf_config(model)
    hf_config.update({**TOKEN_IDS, "max_position_embeddings": 32768, "head_dim": model.blocks["0"].attention.head_dim})
    return hf_config

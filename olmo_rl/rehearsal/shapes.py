"""A model's config with no network: from this machine, or else from a table of the published models' sizes."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.families import read_hf_config
from olmo_rl.nn.hub import hub_name, load_hf_config
from olmo_rl.store.hub import split_revision


def _sizes(width: int, layers: int, heads: int, key_heads: int, mlp_width: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": mlp_width,
    }


_OLMO2 = {"model_type": "olmo2", "vocab_size": 100352}
_OLMO3 = {"model_type": "olmo3", "vocab_size": 100278, "sliding_window": 4096}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128}
_LLAMA2 = {"model_type": "llama", "vocab_size": 32000}
_LLAMA3 = {"model_type": "llama", "vocab_size": 128256}
_QWEN3_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_OLMOE = {"model_type": "olmoe", "vocab_size": 50304, "num_experts": 64}
_TIED = {"tie_word_embeddings": True}

PUBLISHED_SIZES = {
    r"allenai/OLMo-2-\d{4}-1B": _OLMO2 | _sizes(2048, 16, 16, 16, 8192),
    r"allenai/OLMo-2-\d{4}-7B": _OLMO2 | _sizes(4096, 32, 32, 32, 11008),
    r"allenai/OLMo-2-\d{4}-13B": _OLMO2 | _sizes(5120, 40, 40, 40, 13824),
    r"allenai/OLMo-2-\d{4}-32B": _OLMO2 | _sizes(5120, 64, 40, 8, 27648),
    r"allenai/Olmo-3(\.1)?(-\d{4})?-7B": _OLMO3 | _sizes(4096, 32, 32, 32, 11008),
    r"allenai/Olmo-3(\.1)?(-\d{4})?-32B": _OLMO3 | _sizes(5120, 64, 40, 8, 27648),
    r"Qwen/Qwen3-0\.6B": _QWEN3 | _sizes(1024, 28, 16, 8, 3072) | _TIED,
    r"Qwen/Qwen3-1\.7B": _QWEN3 | _sizes(2048, 28, 16, 8, 6144) | _TIED,
    r"Qwen/Qwen3-4B": _QWEN3 | _sizes(2560, 36, 32, 8, 9728) | _TIED,
    r"Qwen/Qwen3-8B": _QWEN3 | _sizes(4096, 36, 32, 8, 12288),
    r"Qwen/Qwen3-14B": _QWEN3 | _sizes(5120, 40, 40, 8, 17408),
    r"Qwen/Qwen3-32B": _QWEN3 | _sizes(5120, 64, 64, 8, 25600),
    r"Qwen/Qwen3-30B-A3B": _QWEN3 | _sizes(2048, 48, 32, 4, 6144) | _QWEN3_EXPERTS,
    r"allenai/OLMoE-1B-7B": _OLMOE | _sizes(2048, 16, 16, 16, 1024),
    r"meta-llama/Llama-2-7b": _LLAMA2 | _sizes(4096, 32, 32, 32, 11008),
    r"meta-llama/Llama-2-13b": _LLAMA2 | _sizes(5120, 40, 40, 40, 13824),
    r"meta-llama/Llama-2-70b": _LLAMA2 | _sizes(8192, 80, 64, 8, 28672),
    r"meta-llama/Llama-3\.2-1B": _LLAMA3 | _sizes(2048, 16, 32, 8, 8192) | _TIED,
    r"meta-llama/Llama-3\.1-8B": _LLAMA3 | _sizes(4096, 32, 32, 8, 14336),
    r"meta-llama/Llama-3\.1-70B": _LLAMA3 | _sizes(8192, 80, 64, 8, 28672),
    r"meta-llama/Llama-3\.1-405B": _LLAMA3 | _sizes(16384, 126, 128, 8, 53248),
    r"HuggingFaceTB/SmolLM2-135M": _LLAMA2 | {"vocab_size": 49152} | _sizes(576, 30, 9, 3, 1536) | _TIED,
}
"""Only what memory depends on. A name may go on after a hyphen, as in `-Base` or `-Think-DPO`."""


class UnknownSizes(Exception):
    """Only the hub, or a mount that only the job has, could say."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The sizes of {name} are not known here. Name a folder that holds its config.json.")


def offline_hf_config(model: ModelConfig) -> Any:
    repository = hub_name(model.name)
    if repository is None:
        if model.name.startswith("/") and not Path(model.name).exists():
            raise UnknownSizes(model.name)
        return load_hf_config(model.source)
    cached = try_to_load_from_cache(repository, "config.json", revision=split_revision(model.source)[1])
    if isinstance(cached, str):
        return load_hf_config(str(Path(cached).parent))
    for pattern, fields in PUBLISHED_SIZES.items():
        if re.fullmatch(f"{pattern}(-.*)?", repository, re.IGNORECASE):
            return read_hf_config(fields, repository)
    raise UnknownSizes(model.name)

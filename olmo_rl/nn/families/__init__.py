"""The model families, one file each. The learner and the embedded engine are both built from what these say."""

from collections.abc import Mapping
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.families.base import Architecture, Family
from olmo_rl.nn.families.gemma3 import Gemma3
from olmo_rl.nn.families.llama import Llama
from olmo_rl.nn.families.mistral import Mistral
from olmo_rl.nn.families.olmo2 import Olmo2
from olmo_rl.nn.families.olmo3 import Olmo3
from olmo_rl.nn.families.olmoe import Olmoe
from olmo_rl.nn.families.qwen2 import Qwen2
from olmo_rl.nn.families.qwen3 import Qwen3
from olmo_rl.nn.families.qwen3_moe import Qwen3Moe
from olmo_rl.nn.families.unsupported import why_unsupported

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (Llama(), Mistral(), Qwen2(), Qwen3(), Qwen3Moe(), Olmo2(), Olmo3(), Olmoe(), Gemma3())
}
"""By the `model_type` of a Hugging Face config."""


def family_of(fields: Mapping[str, Any], name: str) -> Family:
    """The family of the model `name`, from the fields of its config.json."""
    model_type = str(fields.get("model_type"))
    if model_type not in FAMILIES:
        classes = ", ".join(fields.get("architectures") or []) or "unknown"
        raise UsageError(
            f"The model '{name}' has the architecture {classes} (model_type '{model_type}'), which is not supported. "
            f"{why_unsupported(fields)}Supported model types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def read_hf_config(fields: Mapping[str, Any], name: str) -> Any:
    """The transformers config for the fields of a config.json. What the learner cannot build is refused."""
    from transformers import CONFIG_MAPPING

    family = family_of(fields, name)
    if fields.get("quantization_config"):
        raise UsageError(f"The model '{name}' is quantized, and cannot be trained. Use its unquantized version.")
    try:
        hf_config = CONFIG_MAPPING[family.model_type].from_dict(family.mend_fields(dict(fields)))
    except Exception as error:  # Its validators raise their own kinds.
        raise UsageError(f"The config.json of '{name}' is not a valid config: {error}") from error
    for setting in family.unsupported_settings(hf_config):
        raise UsageError(f"The model '{name}' has {setting}.")
    return hf_config


def architecture_of(hf_config: Any) -> Architecture:
    """The architecture that a transformers config describes."""
    name = hf_config.name_or_path or hf_config.model_type
    family = family_of({"model_type": hf_config.model_type, "architectures": hf_config.architectures}, name)
    for setting in family.unsupported_settings(hf_config):
        raise UsageError(f"The model '{name}' has {setting}.")
    return family.architecture(hf_config)

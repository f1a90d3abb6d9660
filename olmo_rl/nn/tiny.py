"""Small random models with a byte-level tokenizer, made on demand, so that trying things needs no download."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olmo_rl.nn.families import FAMILIES, architecture_of
from olmo_rl.store.cache import cached_folder

_VERSION = 1
"""Part of the cache's path: raise it when a model changes."""

_SPECIAL_TOKENS = ("<|pad|>", "<|im_start|>", "<|im_end|>", "<|unused|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 256 + len(_SPECIAL_TOKENS)
TOKEN_IDS = {"pad_token_id": 256, "eos_token_id": 258, "bos_token_id": None}

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
TINY_MODELS: dict[str, dict[str, Any]] = {
    name: {"model_type": model_type, **fields}
    for model_type, family in FAMILIES.items()
    for name, fields in family.tiny_models.items()
}
# A random model would never spell out a tool call, so this one's last token is a whole call.
TINY_MODELS["tiny-agent"] = TINY_MODELS["tiny-llama"]
_LAST_TOKENS = {"tiny-agent": "<peek/>"}


def tiny_folder(name: str) -> Path:
    """The folder of one of `TINY_MODELS`."""

    def hf_config() -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**(_SHAPE | TOKEN_IDS | TINY_MODELS[name]))

    return random_model_folder(name, hf_config)


def random_model_folder(name: str, hf_config: Callable[[], Any]) -> Path:
    """A cached Hugging Face folder with seeded random weights."""

    def fill(folder: Path) -> None:
        _write_model(hf_config(), folder)
        _write_tokenizer(folder, _LAST_TOKENS.get(name, _SPECIAL_TOKENS[-1]))

    return cached_folder(f"models-v{_VERSION}/{name}", fill)


def _write_model(hf_config: Any, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(hf_config)
    usual_norm = 0 if architecture_of(hf_config).norm_style == "one_plus_weight" else 1
    tensors = {}
    for name, parameter in model.named_parameters():
        # Norms and biases are random too, so that a conversion that mixes them up changes the logits.
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        tensors[name] = usual_norm + 0.1 * noise if "norm" in name else 0.02 * noise
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    hf_config.architectures = [type(model).__name__]
    hf_config.dtype = "float32"
    hf_config.save_pretrained(folder)


def _write_tokenizer(folder: Path, last_token: str) -> None:
    """Token i is byte i."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # The byte-level alphabet spells printable bytes as themselves, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL_TOKENS[:-1], last_token])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)

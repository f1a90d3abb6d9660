"""The tokenizer and the stop tokens in a model's folder."""

from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.folder import read_fields
from olmo_rl.store.hub import cause_of

_PROBE = " Add 12345 and 30.5,\n\n\tthen  it's \\frac{x²}{2}!\r\nI'LL e\u0301 é 数学 🙂 "
"""Text on which tokenizers that split, normalize or decode differently disagree."""


def read_tokenizer(folder: Path) -> Any:
    """A transformers tokenizer that gives the ids and the text that the folder's `tokenizer.json` gives."""
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A model's own class takes only the vocabulary from the file, and splits text as that model usually does.
        if type(tokenizer) is not TokenizersBackend and not _follows_file(tokenizer, folder / "tokenizer.json"):
            tokenizer = TokenizersBackend.from_pretrained(folder, **tokenizer.special_tokens_map)
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise UsageError(f"The tokenizer in {folder} cannot be read ({cause_of(error)}). Save it again.") from error
    return tokenizer


def _follows_file(tokenizer: Any, file: Path) -> bool:
    from tokenizers import Tokenizer

    if not file.is_file():
        return True
    stored = Tokenizer.from_file(str(file))
    stored.no_truncation()
    stored.no_padding()
    for text in (_PROBE, _PROBE.strip()):
        ids = stored.encode(text, add_special_tokens=False).ids
        if tokenizer.encode(text, add_special_tokens=False) != ids:
            return False
        if tokenizer.decode(ids, clean_up_tokenization_spaces=False) != stored.decode(ids, skip_special_tokens=False):
            return False
    return True


def read_stop_tokens(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """The end-of-sequence ids of the tokenizer and of the generation config."""
    generation = folder / "generation_config.json"
    listed = read_fields(generation if generation.is_file() else folder / "config.json").get("eos_token_id")
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return tuple(dict.fromkeys(token for token in ids if token is not None))

"""A tokenizer must give back the text that it was given, or the model and the verifiers read other text than meant."""

import os
from typing import Any

from olmo_rl.errors import UsageError

_PLAIN_TEXT = "Add 12 and 30.\n\nAnswer: 42"


def check_round_trip(tokenizer: Any, prompt: str, where: str) -> None:
    """Tries plain text to the letter, and a real prompt but for its white space, which special tokens may move."""
    found = _decoded(tokenizer, _PLAIN_TEXT).strip()
    if found != _PLAIN_TEXT:
        raise _loses_text("The", _PLAIN_TEXT, found)
    given, found = "".join(prompt.split()), "".join(_decoded(tokenizer, prompt).split())
    if found != given:
        start = max(0, len(os.path.commonprefix([given, found])) - 10)
        raise _loses_text(f"{where}: the", given[start : start + 30], found[start : start + 30])


def _decoded(tokenizer: Any, text: str) -> str:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _loses_text(opening: str, given: str, found: str) -> UsageError:
    return UsageError(
        f"{opening} model's tokenizer loses text: {given!r} comes back as {found!r}. Mend the normalizer, the "
        "pre-tokenizer or the decoder in its tokenizer.json, or take the tokenizer that the model was published with."
    )

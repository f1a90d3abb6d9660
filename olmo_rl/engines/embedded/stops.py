"""Finds stop strings in sampled tokens while decoding almost none of them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from olmo_rl.nn.hub import load_tokenizer


class StopStrings:
    """Matches against the completion's text, special tokens included. The tokenizer loads on first use."""

    def __init__(self, tokenizer_folder: Path, vocab_size: int) -> None:
        self._folder, self._vocab_size = tokenizer_folder, vocab_size
        self._seen: set[str] = set()
        self.may_end = np.zeros(vocab_size, bool)
        """The tokens that could complete one of the strings given to `watch`. Only they need a call to `found`."""

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(str(self._folder))

    @cached_property
    def _texts(self) -> list[str]:
        ids = [[token] for token in range(min(self._vocab_size, len(self._tokenizer)))]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def watch(self, strings: tuple[str, ...]) -> None:
        for last in {string[-1] for string in strings} - self._seen:
            self._seen.add(last)
            # Alone, a token may lose its leading space, and part of a character decodes as U+FFFD.
            marks = {last} if last.isascii() else {last, "\ufffd"}
            self.may_end[: len(self._texts)] |= [last == " " or not marks.isdisjoint(text) for text in self._texts]

    def found(self, strings: tuple[str, ...], completion: np.ndarray) -> bool:
        tail = completion[-max(len(string.encode()) for string in strings) - 1 :]
        text = self._tokenizer.decode(tail.tolist(), clean_up_tokenization_spaces=False)
        return any(string in text for string in strings)

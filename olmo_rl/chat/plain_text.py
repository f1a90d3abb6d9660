"""Tokenizing what a tool or an environment says, so that none of it becomes a special token."""

import re
from typing import Any

BREAK = "7c1fOLMORLBREAK93ae"
"""Marks a place where text is tokenized in two parts. Letters and digits pass unchanged through any template."""
_CUT = " [...] "


class PlainText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Tags such as `<tool_call>` are tokens too, though not marked special. Runs of spaces are only text.
        markers = []
        for token in tokenizer.added_tokens_decoder.values():
            if len(token.content) > 1 and (token.special or token.content[0] in "<["):
                markers.append(re.escape(token.content))
        self._marker_start = re.compile(f"(?={'|'.join(markers) or '(?!)'})(.)", re.DOTALL)

    def defuse(self, text: str) -> str:
        """Puts a `BREAK` inside each marker, so that "<|im_end|>" is read as it is spelled, and not as that token."""
        return self._marker_start.sub(rf"\g<1>{BREAK}", text)

    def tokens(self, text: str) -> list[int]:
        """For text that does not start a sequence, and that may have breaks."""
        # After a special token, no tokenizer takes the text for a start, which SentencePiece would give a space.
        anchor = self._tokenizer.eos_token or ""
        ids: list[int] = []
        for part in text.split(BREAK):
            ids += self._tokenizer.encode(anchor + part, add_special_tokens=False, verbose=False)[bool(anchor) :]
        return ids

    def cut(self, text: str, limit: int) -> str:
        """At most `limit` tokens of the text: its start and its end, where a result or an error is."""
        # Tokenizing megabytes only to drop them would hold up every other episode.
        characters = 32 * limit
        if len(text) > 2 * characters:
            text = text[:characters] + _CUT + text[-characters:]
        text = text.encode(errors="replace").decode()  # A tokenizer refuses half a surrogate pair.
        shortened, kept = text, len(text)
        while (count := len(self.tokens(self.defuse(shortened)))) > limit and kept:
            kept = min(kept - 1, kept * limit // count)
            shortened = text[:kept]
            if kept > 2 * len(_CUT):
                shortened = text[: kept - kept // 2] + _CUT + text[-(kept // 2) :]
        return shortened

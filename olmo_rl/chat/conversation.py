"""From the messages that answer a reply to the tokens that the model's next turn reads."""

import os
import re
from collections.abc import Sequence
from typing import Any

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.types import Message, Turn

_BREAK = "7c1fOLMORLBREAK93ae"
"""Marks a place where text is tokenized in two parts. Letters and digits pass unchanged through any template."""
_CUT = " [...] "


class ConversationRenderer:
    """Continues a conversation as its template would, without tokenizing the sampled tokens again.

    The template renders the conversation before and after a turn. If the second text goes on from the first and the
    reply, only the rest is tokenized. If not, the template has rewritten history, as Qwen3's does when it drops earlier
    reasoning: the context is then cut back to what both have in common.
    """

    def __init__(self, renderer: PromptRenderer) -> None:
        self.renderer = renderer
        self._tokenizer = tokenizer = renderer.tokenizer
        # Tags such as `<tool_call>` are tokens too, though not marked special. Runs of spaces are only text.
        markers = []
        for token in tokenizer.added_tokens_decoder.values():
            if len(token.content) > 1 and (token.special or token.content[0] in "<["):
                markers.append(re.escape(token.content))
        self._marker_start = re.compile(f"(?={'|'.join(markers) or '(?!)'})(.)", re.DOTALL)

    def as_plain_text(self, text: str) -> str:
        """Makes the text read as it is spelled: "<|im_end|>" in it no longer becomes that token."""
        return self._marker_start.sub(rf"\g<1>{_BREAK}", text)

    def cut(self, text: str, limit: int) -> str:
        """At most `limit` tokens of the text: its start and its end, where a result or an error is."""
        # Tokenizing megabytes only to drop them would hold up every other episode.
        characters = 32 * max(limit, 1)
        if len(text) > 2 * characters:
            text = text[:characters] + _CUT + text[-characters:]
        shortened, kept = text, len(text)
        while (count := len(self.tokens(self.as_plain_text(shortened)))) > limit and kept:
            kept = min(kept - 1, kept * limit // count)
            shortened = text[:kept]
            if kept > 2 * len(_CUT):
                shortened = text[: kept - kept // 2] + _CUT + text[-(kept // 2) :]
        return shortened

    def tokens(self, text: str) -> list[int]:
        """For text that does not start a sequence."""
        # After a special token, no tokenizer takes the text for a start, which SentencePiece would give a space.
        anchor = self._tokenizer.eos_token or ""
        ids: list[int] = []
        for part in text.split(_BREAK):
            ids += self._tokenizer.encode(anchor + part, add_special_tokens=False, verbose=False)[bool(anchor) :]
        return ids

    def turn(
        self, before: Sequence[Message], after: Sequence[Message], context: Sequence[int], sampled: int, **extra: Any
    ) -> Turn:
        """`context` ends with the `sampled` tokens of a reply. `after` is `before`, that reply, and its answers."""
        reply = self._tokenizer.decode(
            list(context[len(context) - sampled :]), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        read = self.renderer.text(before, **extra) + reply
        wanted = self.renderer.text(after, **extra)
        if wanted.startswith(read):
            return Turn(sampled, tuple(self.tokens(wanted[len(read) :])))

        start, has_break, rest = wanted.partition(_BREAK)
        ids = list(self.renderer.tokens(start))
        if has_break:
            ids += self.tokens(rest)
        kept = len(os.path.commonprefix([list(context), ids]))
        return Turn(sampled, tuple(ids[kept:]), kept if kept < len(context) else None)

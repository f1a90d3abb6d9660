"""From messages to the token ids that an engine and the learner both see, and from a reply's ids to its text."""

import datetime
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jinja2

from olmo_rl.chat.templates import LEADING_BOS, TEMPLATES
from olmo_rl.errors import UsageError

_SET_BY_THE_RENDERER = ("messages", "add_generation_prompt", "strftime_now", "chat_template", "tokenize", "tools")
_TAGS_INSIDE_A_REPLY = ("<think>", "</think>", "<answer>", "</answer>")
_LOOKS_LIKE_A_TOKEN = r"<\|[^\s<>]+\|>"


def today() -> str:
    return datetime.date.today().isoformat()


def parse_date(date: str) -> datetime.datetime:
    """Midnight of that day."""
    try:
        return datetime.datetime.strptime(date, "%Y-%m-%d")
    except ValueError:
        raise UsageError(f"The template's date must be written as 2025-01-31, not {date!r}.") from None


class PromptRenderer:
    """Applies a chat template, and knows how that template ends a turn.

    renderer = PromptRenderer(tokenizer, TEMPLATES["chatml_boxed"])
    prompt = renderer.tokens(renderer.text([{"role": "user", "content": "2 + 3?"}]))
    stops = renderer.stop_tokens([tokenizer.eos_token_id])
    graded = renderer.reply_text(sampled_ids, stops)
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
        add_bos: bool | None = None,
    ) -> None:
        """`template` is Jinja source; by default, the tokenizer's own. The rest is as in `PromptDatasetConfig`."""
        if template is None and not tokenizer.chat_template:
            raise UsageError(
                f"The tokenizer has no chat template. Set chat_template to a file or one of: {', '.join(TEMPLATES)}."
            )
        self.tokenizer = tokenizer
        self.template: str = template or tokenizer.get_chat_template()
        self.variables = dict(variables or {})
        self.date = date or today()
        self._now = parse_date(self.date)
        self._bos = tokenizer.bos_token_id
        self.add_bos = add_bos
        self._always_bos = tokenizer.encode("a")[:1] == [self._bos] if add_bos is None else add_bos
        if add_bos and self._bos is None:
            raise UsageError("add_bos is true, but the tokenizer has no BOS token. Remove the setting.")
        if add_bos is False and self.template in TEMPLATES.values():
            self.template = self.template.removeprefix(LEADING_BOS)
        for name in self.variables:
            if name in _SET_BY_THE_RENDERER or not name.isidentifier():
                raise UsageError(f"template_variables cannot set '{name}'. Remove it.")
            if not re.search(rf"\b{name}\b", self.template):
                raise UsageError(f"template_variables sets '{name}', which the chat template never reads. Remove it.")

    @property
    def settings(self) -> dict[str, Any]:
        """What makes the same renderer on any day, under the keys of `PromptDatasetConfig`."""
        return {
            "chat_template": self.template,
            "template_variables": self.variables,
            "add_bos": self.add_bos,
            "date": self.date,
        }

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self.template

    def text(self, messages: Sequence[Mapping[str, Any]], where: str = "", *, reply: bool = True, **extra: Any) -> str:
        """With `reply`, the text ends by opening the assistant's turn. `extra` is for the template, as `tools` is."""
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=reply,
                strftime_now=self._now.strftime,  # hides the clock that transformers offers under this name
                **self.variables,
                **extra,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"{where}: the chat template failed on this row: {error}") from None

    def tokens(self, text: str) -> tuple[int, ...]:
        """A prompt starts with one BOS if the template, the tokenizer or `add_bos` asks for any."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        written = 0
        while written < len(ids) and ids[written] == self._bos:
            written += 1
        if written or self._always_bos:
            return (self._bos, *ids[written:])
        return tuple(ids)

    def conversation(self, messages: Sequence[Mapping[str, str]], where: str = "") -> list[int]:
        """The ids that a reward model reads: those of transformers' `apply_chat_template`, with nothing added."""
        return self.tokenizer.encode(self.text(messages, where, reply=False), add_special_tokens=False, verbose=False)

    @functools.cached_property
    def end_of_turn(self) -> str | None:
        """The marker that the template writes after a reply, such as "<|im_end|>". Plain-text templates have none."""
        markers = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        markers.sort(key=len, reverse=True)
        pattern = "|".join([*map(re.escape, markers), _LOOKS_LIKE_A_TOKEN])
        for marker in re.findall(pattern, self._text_after_a_reply()):
            if marker not in _TAGS_INSIDE_A_REPLY:
                return marker
        return None

    def stop_tokens(self, model_stops: Sequence[int]) -> tuple[int, ...]:
        """The model's own stop tokens, and the template's end of turn."""
        closing = self.tokenizer.get_added_vocab().get(self.end_of_turn)
        if closing is None or closing in model_stops:
            return tuple(model_stops)
        return (*model_stops, closing)

    @functools.cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """The end of turn, where the tokenizer has no token for it and the model must spell it out."""
        if self.end_of_turn is None or self.end_of_turn in self.tokenizer.get_added_vocab():
            return ()
        return (self.end_of_turn,)

    def reply_text(self, tokens: Sequence[int], stop_tokens: Collection[int]) -> str:
        """What verifiers read: all that was sampled, special tokens too, less the token or marker that closed it."""
        ids = [int(token) for token in tokens]
        if ids and ids[-1] in stop_tokens:
            ids.pop()
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        for marker in self.stop_strings:
            text = text.partition(marker)[0]
        return text

    def _text_after_a_reply(self) -> str:
        """What the template writes between a reply and the next message, found by rendering a made-up dialogue."""
        first, reply, second = "FirstMessage", "TheReply", "SecondMessage"
        dialogue = [
            {"role": "user", "content": first},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": second},
        ]
        # A template made for one question may refuse a dialogue, or leave the reply out. It closes the question alike.
        for length, content in ((3, reply), (2, reply), (1, first)):
            try:
                text = self.text(dialogue[:length], reply=False)
            except UsageError:
                continue
            if content in text:
                return text.partition(content)[2].partition(second)[0]
        return ""

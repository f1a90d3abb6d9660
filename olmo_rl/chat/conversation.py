"""From the messages that answer a reply to the tokens that the model's next turn reads."""

import copy
import json
import os
from collections.abc import Sequence
from typing import Any

from olmo_rl.chat.plain_text import BREAK, PlainText
from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.tool_formats import Schema, ToolFormat, choose_format
from olmo_rl.errors import UsageError
from olmo_rl.types import Message, Turn

_PROBE = "ProbeText"
_QUESTION, _REPLY = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}


class ConversationRenderer:
    """Continues a conversation as its template would, without tokenizing the sampled tokens again.

    The template renders the conversation before and after a turn. If the second text goes on from the first and the
    reply, only the rest is tokenized. If not, the template has rewritten history, as Qwen3's does when it drops earlier
    reasoning: the context is then cut back to what both have in common.
    """

    def __init__(self, renderer: PromptRenderer, tool_format: str = "auto", describe_tools: bool = True) -> None:
        self.renderer = renderer
        self.plain = PlainText(renderer.tokenizer)
        self.tool_format: ToolFormat = choose_format(tool_format, renderer.template)
        self.tools: Sequence[Schema] = ()
        self._describe_tools = describe_tools
        self._probed: dict[str, bool] = {}

    def with_tools(self, tools: Sequence[Schema]) -> "ConversationRenderer":
        """For the conversations of one group, whose tools may be its own."""
        changed = copy.copy(self)
        changed.tools = tools
        return changed

    def prompt_tokens(self, messages: Sequence[Message], where: str) -> tuple[int, ...]:
        return self.renderer.tokens(self._text(messages, (), where))

    def turn(
        self,
        prompt: Sequence[Message],
        transcript: Sequence[Message],
        added: Sequence[Message],
        context: Sequence[int],
        sampled: int,
    ) -> Turn:
        """`context` ends with the `sampled` tokens of a reply. `added` is that reply's message, and its answers."""
        reply = self.renderer.tokenizer.decode(
            list(context[len(context) - sampled :]), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        read = self._text(prompt, transcript) + reply
        wanted = self._text(prompt, [*transcript, *added])
        if wanted.startswith(read):
            return Turn(sampled, tuple(self.plain.tokens(wanted[len(read) :])))

        start, has_break, rest = wanted.partition(BREAK)
        ids = list(self.renderer.tokens(start))
        if has_break:
            ids += self.plain.tokens(rest)
        kept = len(os.path.commonprefix([list(context), ids]))
        return Turn(sampled, tuple(ids[kept:]), kept if kept < len(context) else None)

    def _text(self, prompt: Sequence[Message], transcript: Sequence[Message], where: str = "A later turn") -> str:
        """It ends where the model goes on."""
        messages, extra = self._with_tool_descriptions(prompt)
        later = self._for_template(transcript)
        unfinished = ""
        if later and later[-1]["role"] == "assistant":
            unfinished = later.pop()["content"]
        return self.renderer.text([*messages, *later], where, **extra) + unfinished

    def _for_template(self, transcript: Sequence[Message]) -> list[dict[str, str]]:
        """A reply stays the text that was sampled, calls included, so the template never respells a call."""
        messages: list[dict[str, str]] = []
        for message in transcript:
            role, content, joint = message["role"], message["content"], ""
            if role != "assistant":
                content = self.plain.defuse(content)
            if role == "tool" and self.tool_format.is_inline:
                role, content = "assistant", f"<output>\n{content}\n</output>\n"
            elif role == "tool":
                role = next((each for each in self.tool_format.result_roles if self._shows_role(each)), "user")
                if role == "user":
                    content = f"<tool_response>\n{content}\n</tool_response>"
            if role == "user":
                joint = "\n"  # Some templates insist that the user and the assistant alternate.
            if messages and messages[-1]["role"] == role and role in ("user", "assistant"):
                messages[-1]["content"] += joint + content
            else:
                messages.append({"role": role, "content": content})
        return messages

    def _with_tool_descriptions(self, prompt: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the template's arguments. The template's own words come first, as the model knows them."""
        first, *others = prompt
        if not self.tools or not self._describe_tools:
            return list(prompt), {}
        has_system = first["role"] == "system"
        if self.tool_format.is_native_to(self.renderer.template):
            functions = [{"type": "function", "function": tool} for tool in self.tools]
            probe = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {}}}
            if self._shows("tools", [_QUESTION], tools=[probe]):
                return list(prompt), {"tools": functions}
            # Olmo 3's first templates read them from the system message.
            if self._shows("functions", [{"role": "system", "content": "", "functions": _PROBE}, _QUESTION]):
                system = first if has_system else {"role": "system", "content": "You can call these functions."}
                return [{**system, "functions": json.dumps(functions)}, *(others if has_system else prompt)], {}

        instructions = self.tool_format.instructions(self.tools)
        if has_system:
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *others], {}
        if self._shows("system", [{"role": "system", "content": _PROBE}, _QUESTION]):
            return [{"role": "system", "content": instructions}, *prompt], {}
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *others], {}

    def _shows_role(self, role: str) -> bool:
        return self._shows(f"role {role}", [_QUESTION, _REPLY, {"role": role, "content": _PROBE}])

    def _shows(self, question: str, messages: list[Message], **extra: Any) -> bool:
        """Whether the template writes the probe's text. Many drop what they do not know, with no error."""
        if question not in self._probed:
            try:
                self._probed[question] = _PROBE in self.renderer.text(messages, **extra)
            except UsageError:
                self._probed[question] = False
        return self._probed[question]

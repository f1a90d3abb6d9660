"""From messages to the token ids that an engine and the learner both see."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from olmo_rl.data.text import read_text
from olmo_rl.errors import UsageError, suggest


def _template(before: str, each: str, after: str) -> str:
    return "{{ bos_token or '' }}" + before + "{% for m in messages %}{{ " + each + " }}{% endfor %}{{ " + after + " }}"


TEMPLATES = {
    "role_tags": _template(
        "",
        r"'<|' + m.role + '|>\n' + m.content + (eos_token if m.role == 'assistant' else '') + '\n'",
        r"'<|assistant|>\n'",
    ),
    "chatml_boxed": _template(
        "",
        r"'<|im_start|>' + m.role + '\n' + m.content"
        r" + ('\n\nWork through this step by step, and give the final answer in \\boxed{}.' if loop.last else '')"
        r" + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
    ),
    "answer_line": _template(
        "Work through the problem below step by step.\n\n",
        r"m.content + '\n\n'",
        r"""'End with a line that has "Answer:" and then only the final answer.\n\n'""",
    ),
    "think_answer": _template(
        "In this dialogue the assistant first reasons between <think> and </think>, "
        "and then gives only the final answer between <answer> and </answer>.\n\n",
        r"m.role | capitalize + ': ' + m.content + '\n'",
        "'Assistant: <think>'",
    ),
}


def load_template(name: str | None, built_in: Mapping[str, str] = TEMPLATES) -> str | None:
    """The Jinja source of a built-in template or of a file. None stands for the tokenizer's own."""
    if name is None or name in built_in:
        return built_in.get(name or "")
    if not os.path.isfile(os.path.expanduser(name)):
        raise UsageError(f"chat_template '{name}' is neither a file nor a built-in one. {suggest(name, built_in)}")
    if not (template := read_text(name)).strip():
        raise UsageError(f"The chat template {name} is empty.")
    return template


def with_system_prompt(messages: Sequence[Mapping[str, str]], text: str | None) -> tuple[Mapping[str, str], ...]:
    """None keeps the conversation's own system message, and "" removes it."""
    if text is None:
        return tuple(messages)
    others = tuple(message for message in messages if message["role"] != "system")
    return ({"role": "system", "content": text}, *others) if text else others


class PromptRenderer:
    """Applies a chat template. A prompt starts with one BOS if the template or the tokenizer asks for any."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        """`template` is Jinja source; by default, the tokenizer's own."""
        self.tokenizer = tokenizer
        if template is None and not tokenizer.chat_template:
            raise UsageError(
                f"The tokenizer has no chat template. Set chat_template to a file or one of: {', '.join(TEMPLATES)}."
            )
        self.template: str = template or tokenizer.get_chat_template()
        self._bos = tokenizer.bos_token_id
        self._adds_bos = tokenizer.encode("a")[:1] == [self._bos]

    def text(self, messages: Sequence[Mapping[str, str]], where: str = "", *, reply: bool = True) -> str:
        """With `reply`, the text ends by opening the assistant's turn."""
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), chat_template=self.template, tokenize=False, add_generation_prompt=reply
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"{where}: the chat template failed on this row: {error}") from None

    def tokens(self, text: str) -> tuple[int, ...]:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        written = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
        return (self._bos, *ids[written:]) if written or self._adds_bos else tuple(ids)

    def conversation(self, messages: Sequence[Mapping[str, str]], where: str = "") -> list[int]:
        """The ids that a reward model reads: those of transformers' `apply_chat_template`, with nothing added."""
        return self.tokenizer.encode(self.text(messages, where, reply=False), add_special_tokens=False, verbose=False)

"""A written conversation as training sequences: the tokens that the model would read, and those it should write."""

from collections.abc import Sequence
from typing import NamedTuple

from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.errors import UsageError
from olmo_rl.types import Message

_OPEN_THINKING = "<think>"


class Demonstration(NamedTuple):
    tokens: Sequence[int]
    replies: list[tuple[int, int]]
    """The start and end, in `tokens`, of each reply with the token that closes it."""


def demonstrations(chat: ConversationRenderer, messages: Sequence[Message], where: str) -> list[Demonstration]:
    """Each reply follows the very prompt that sampling would give it.

    That is one sequence, and one more wherever the template rewrites history, as by dropping earlier reasoning.
    """
    found: list[Demonstration] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt_text = chat.renderer.text(messages[:index], where)
        prompt = list(chat.renderer.tokens(prompt_text))
        tokens = prompt + chat.plain.tokens(_reply_text(chat, messages[: index + 1], prompt_text, where))
        replies = [(len(prompt), len(tokens))]
        if found and prompt[: len(found[-1].tokens)] == found[-1].tokens:
            replies = found.pop().replies + replies
        found.append(Demonstration(tokens, replies))
    return found


def _reply_text(chat: ConversationRenderer, messages: Sequence[Message], prompt: str, where: str) -> str:
    """The last message as the model should write it after `prompt`, up to the marker that ends its turn."""
    renderer, content = chat.renderer, messages[-1]["content"]
    if renderer.end_of_turn is not None and renderer.end_of_turn not in content:
        whole = renderer.text(messages, where, reply=False)
        reply, closing, _ = whole[len(prompt) :].partition(renderer.end_of_turn)
        if whole.startswith(prompt) and closing:
            return reply + closing

    # The template writes a finished turn otherwise than it asks for one, or has no way to close it.
    marker = renderer.end_of_turn or renderer.tokenizer.eos_token
    if marker is None:
        raise UsageError(
            "Neither the chat template nor the tokenizer has a token that ends a reply. Set chat_template."
        )
    if prompt.rstrip().endswith(_OPEN_THINKING) and content.startswith(_OPEN_THINKING):
        opened = prompt[prompt.rindex(_OPEN_THINKING) :]
        content = content.removeprefix(opened if content.startswith(opened) else _OPEN_THINKING)
    return content.removesuffix(marker) + marker

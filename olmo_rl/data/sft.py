"""Conversations to imitate, tokenized, with the places of the assistant's turns."""

import hashlib
import logging
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from olmo_core.config import Config

from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.chat.demonstration import Demonstration, demonstrations
from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.round_trip import check_round_trip
from olmo_rl.chat.templates import with_system_prompt
from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.data.fields import Messages, as_messages, find, is_blank, missing, structured
from olmo_rl.data.in_memory import as_paths
from olmo_rl.data.prompts import PROMPT_COLUMNS, find_prompt
from olmo_rl.data.records import Record
from olmo_rl.data.sources import Source, check_source
from olmo_rl.data.templates import NamesNoFile
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.notices import NOTICE
from olmo_rl.store.path_fields import PathKind, holds

log = logging.getLogger(__name__)

_PROMPT_COLUMNS = ("messages", "conversations", "conversation", *PROMPT_COLUMNS[1:])
_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer")
_FIRST_TEMPLATE = "role_tags"
"""For a tokenizer that has none, as after pre-training. It needs no special token but EOS."""


class Conversation(NamedTuple):
    id: str
    sequences: list[Demonstration]


@dataclass
class SftDataset:
    conversations: list[Conversation]
    skipped: int
    """How many were too long."""
    renderer: PromptRenderer
    prompting: dict[str, Any]
    """As a `PromptDataset`'s."""
    fingerprint: str

    @property
    def longest(self) -> int:
        return max(len(sequence.tokens) for each in self.conversations for sequence in each.sequences)

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """An epoch's shuffled indices into `conversations`."""
        return np.random.default_rng([seed, epoch]).permutation(len(self.conversations))


@dataclass
class SftDatasetConfig(Config):
    """The conversations that supervised fine-tuning imitates.

    SftDatasetConfig(["chats.jsonl"], max_tokens=4096).build(load_tokenizer("tiny"))
    """

    sources: list[str] = field(default_factory=list, metadata=holds(PathKind.DATA))
    """Files, folders, hub datasets or functions, whose rows have `messages`, or a prompt and a `completion`."""
    split: str | None = None
    """Of a hub dataset or a folder. By default its only one, or else "train"."""
    max_tokens: int = 2048
    """A longer conversation is skipped and counted."""
    chat_template: str | None = field(default=None, metadata=holds(PathKind.FILE, builtin=NamesNoFile()))
    """A built-in one, a Jinja file, or Jinja source. By default the tokenizer's own, or else "role_tags"."""
    system_prompt: str | None = None
    """Replaces each row's system message. "" removes it."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """Values that the template reads, such as `{enable_thinking: false}`."""
    date: str | None = None
    """The day, as 2025-01-31, for a template that writes the date. By default, the day on which the run began."""
    add_bos: bool | None = None
    """As for the prompts of reinforcement learning."""
    encoding: str | None = None
    """Of the text files. By default, whichever Unicode encoding or Windows-1252 each is in."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_paths(value) if name == "sources" else value)

    def validate(self) -> None:
        check_field_types(self, "dataset")
        self._as_prompts(self.chat_template).validate()
        for source in self.sources:
            check_source(source, encoding=self.encoding)
        if self.max_tokens < 2:
            raise UsageError(f"dataset.max_tokens must be at least 2, not {self.max_tokens}.")

    def build(self, tokenizer: Any) -> SftDataset:
        """Reads and tokenizes every row. The tokens stay in memory, at four bytes each."""
        self.validate()
        template = self.chat_template
        if template is None and not tokenizer.chat_template:
            template = _FIRST_TEMPLATE
            log.log(
                NOTICE, f"The tokenizer has no chat template, so the model learns '{template}', and exports with it."
            )
        renderer = self._as_prompts(template).renderer(tokenizer)
        chat = ConversationRenderer(renderer)

        conversations, skipped = [], 0
        digest = hashlib.sha256()
        for number, (where, messages) in enumerate(self._rows(), 1):
            if number == 1:
                check_round_trip(tokenizer, messages[-1]["content"], where)
            sequences = demonstrations(chat, with_system_prompt(messages, self.system_prompt), where)
            if max(len(sequence.tokens) for sequence in sequences) > self.max_tokens:
                skipped += 1
                continue
            sequences = [Demonstration(array("i", tokens), replies) for tokens, replies in sequences]
            digest.update(repr(sequences).encode())
            conversations.append(Conversation(str(number), sequences))
        limit = f"dataset.max_tokens={self.max_tokens}"
        if not conversations:
            raise UsageError(f"All {skipped:,} conversations are longer than {limit}. Raise the limit.")
        if skipped:
            log.warning(
                f"Skipped {skipped} of {skipped + len(conversations)} conversations for being longer than {limit}."
            )
        prompting = renderer.settings | {"system_prompt": self.system_prompt}
        return SftDataset(conversations, skipped, renderer, prompting, digest.hexdigest()[:16])

    def _as_prompts(self, template: str | None) -> PromptDatasetConfig:
        return PromptDatasetConfig(
            list(self.sources),
            chat_template=template,
            template_variables=self.template_variables,
            date=self.date,
            add_bos=self.add_bos,
        )

    def _rows(self) -> Iterator[tuple[str, Messages]]:
        for name in self.sources:
            source = Source(name, (*_PROMPT_COLUMNS, *_REPLY_COLUMNS), split=self.split, encoding=self.encoding)
            for record in source:
                messages, used = _read_conversation(record)
                source.report(record, used)
                yield record.where, messages


def _read_conversation(record: Record) -> tuple[Messages, dict[str, str | None]]:
    """Its messages up to the last reply, and the columns that they came from."""
    key, value = find_prompt(record, _PROMPT_COLUMNS)
    if key is None:
        raise missing(record, _PROMPT_COLUMNS, "conversation")
    messages = as_messages(record.where, key, value)
    given = structured(value)
    if isinstance(given, list) and any(isinstance(each, Mapping) and each.get("tool_calls") for each in given):
        raise UsageError(f"{record.where}: `tool_calls` are not read. Write each call into its message's content.")
    used: dict[str, str | None] = {"messages": key}
    system_key, system = find(record, ["system", "system_prompt"])
    if not is_blank(system) and messages[0]["role"] != "system":
        messages, used["system message"] = as_messages(record.where, "system", system, "system") + messages, system_key
    if messages[-1]["role"] != "assistant":
        reply_key, reply = find(record, _REPLY_COLUMNS)
        if reply_key is not None:
            reply = str(reply) if isinstance(reply, int | float) and not is_blank(reply) else reply
            messages, used["reply"] = messages + as_messages(record.where, reply_key, reply, "assistant"), reply_key
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise missing(record, _REPLY_COLUMNS, "reply from the assistant")
    if roles[0] == "assistant":
        raise UsageError(f"{record.where}: the assistant speaks first, so its reply has no prompt. Add a message.")
    return messages, used

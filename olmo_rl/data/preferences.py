"""Pairs of a chosen and a rejected reply, tokenized as TRL's `RewardTrainer` does it."""

import hashlib
import json
import logging
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from olmo_core.config import Config

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.templates import TEMPLATES
from olmo_rl.data.fields import Messages, as_messages, find, is_blank, missing, structured
from olmo_rl.data.in_memory import as_paths
from olmo_rl.data.prompts import PROMPT_COLUMNS, find_prompt
from olmo_rl.data.records import Record
from olmo_rl.data.sources import Source, check_source
from olmo_rl.data.templates import NamesNoFile, load_template
from olmo_rl.errors import UsageError
from olmo_rl.store.path_fields import PathKind, holds

log = logging.getLogger(__name__)

_PROMPT_COLUMNS = tuple(column for column in PROMPT_COLUMNS if column != "messages")  # that one repeats `chosen`
_NAMED_TEMPLATES = {**TEMPLATES, **dict.fromkeys(("auto", "tokenizer", "plain"), "")}
_PLAIN = (
    "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    "{% if not messages[-1].content.endswith(eos_token) %}{{ eos_token }}{% endif %}"
)


class Pair(NamedTuple):
    id: str
    chosen: Sequence[int]
    """The token ids of the prompt and the better reply."""
    rejected: Sequence[int]
    margin: float = 0.0


@dataclass
class PreferenceDataset:
    train: list[Pair]
    held_out: list[Pair]
    skipped: int
    """How many pairs were too long."""
    chat_template: str
    """How the pairs were rendered. As the exported tokenizer's template, it makes every user render text alike."""
    fingerprint: str

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """An epoch's shuffled indices into `train`."""
        return np.random.default_rng([seed, epoch]).permutation(len(self.train))


@dataclass
class PreferenceDatasetConfig(Config):
    """The pairs that a reward model learns from.

    pairs = PreferenceDatasetConfig(["pairs.jsonl"], held_out=0.05).build(tokenizer)
    """

    sources: list[str] = field(default_factory=list, metadata=holds(PathKind.DATA))
    """Files, folders, hub datasets or "module:function", whose rows have `chosen`, `rejected`, and perhaps a prompt
    and a `margin`."""
    split: str | None = None
    """Of a hub dataset or a folder. By default its only one, or else "train"."""
    max_tokens: int = 1024
    """A pair is skipped and counted if either side, with its prompt, is longer."""
    held_out: float = 0.1
    """The share of the prompts whose pairs are kept out of training, to measure accuracy on."""
    chat_template: str = field(default="auto", metadata=holds(PathKind.FILE, builtin=NamesNoFile(_NAMED_TEMPLATES)))
    """A built-in one, a Jinja file, Jinja source, "tokenizer" for its own, or "plain" for prompt, reply and EOS with
    nothing between. "auto" is plain if all rows are plain text under TRL's column names."""
    seed: int = 0
    """Decides which prompts are held out."""
    encoding: str | None = None
    """Of the text files. By default, whichever Unicode encoding or Windows-1252 each is in."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_paths(value) if name == "sources" else value)

    def validate(self) -> None:
        if not self.sources:
            raise UsageError("There are no preference pairs: give --data, or list them under `sources`.")
        for source in self.sources:
            check_source(source, encoding=self.encoding)
        if self.max_tokens < 1:
            raise UsageError(f"The pairs' max_tokens must be at least 1, not {self.max_tokens}.")
        if not 0 <= self.held_out < 1:
            raise UsageError(f"held_out is a share, at least 0 and below 1, not {self.held_out}.")
        load_template(self.chat_template, _NAMED_TEMPLATES)

    def build(self, tokenizer: Any) -> PreferenceDataset:
        self.validate()
        rows = list(self._rows())
        template = load_template(self.chat_template, _NAMED_TEMPLATES)
        if self.chat_template == "plain" or (self.chat_template == "auto" and all(row.is_plain for row in rows)):
            template = "{{ bos_token }}" * (tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]) + _PLAIN
        elif not template and not tokenizer.chat_template:
            raise UsageError("The tokenizer has no chat template. Set chat_template to a Jinja file, or to 'plain'.")
        elif lone := next((row for row in rows if len(row.chosen) == 1), None):
            raise UsageError(f"{lone.where}: a chat template needs a prompt. Add one, or set chat_template to 'plain'.")
        renderer = PromptRenderer(tokenizer, template or None)

        digest = hashlib.sha256(f"{self.seed} {self.held_out}".encode())
        pairs, lots = [], []
        for number, row in enumerate(rows, 1):
            chosen, rejected = (
                array("i", renderer.conversation(side, row.where)) for side in (row.chosen, row.rejected)
            )
            if max(len(chosen), len(rejected)) <= self.max_tokens:
                pairs.append(Pair(str(number), chosen, rejected, row.margin))
                digest.update(chosen.tobytes() + rejected.tobytes() + repr(row.margin).encode())
                # Pairs with one prompt draw the same lot, so that no held-out prompt is trained on.
                lots.append(hashlib.sha256(json.dumps([self.seed, row.chosen[:-1] or row.chosen]).encode()).digest())
        if not pairs:
            raise UsageError(f"All {len(rows):,} pairs are longer than max_tokens={self.max_tokens}. Raise the limit.")
        if skipped := len(rows) - len(pairs):
            log.warning(
                "Skipped %d of %d pairs for being longer than max_tokens=%d.", skipped, len(rows), self.max_tokens
            )
        if ties := sum(pair.chosen == pair.rejected for pair in pairs):
            log.warning("In %d of %d pairs, chosen and rejected are the same text.", ties, len(pairs))
        drawn = sorted(set(lots))
        held = set(drawn[: min(len(drawn) - 1, math.ceil(round(self.held_out * len(drawn), 6)))])
        return PreferenceDataset(
            train=[pair for pair, lot in zip(pairs, lots, strict=True) if lot not in held],
            held_out=[pair for pair, lot in zip(pairs, lots, strict=True) if lot in held],
            skipped=skipped,
            chat_template=renderer.template,
            fingerprint=digest.hexdigest()[:16],
        )

    def _rows(self) -> Iterator["_Row"]:
        for name in self.sources:
            source = Source(name, ("chosen", "rejected", *_PROMPT_COLUMNS), split=self.split, encoding=self.encoding)
            for record in source:
                row = _read_row(record)
                prompt, margin = find_prompt(record, _PROMPT_COLUMNS)[0], find(record, ["margin"])[0]
                source.report(record, {"prompt": prompt, "replies": "chosen+rejected", "margin": margin})
                yield row


class _Row(NamedTuple):
    where: str
    chosen: Messages
    rejected: Messages
    margin: float
    is_plain: bool


def _read_row(record: Record) -> _Row:
    key, prompt = find_prompt(record, _PROMPT_COLUMNS)
    context = () if key is None or is_blank(prompt) else as_messages(record.where, key, prompt, strip=False)
    is_plain = key in (None, "prompt") and not _is_conversation(prompt)
    sides = []
    for column in ("chosen", "rejected"):
        found, value = find(record, [column])
        if found is None:
            raise missing(record, [column], f"{column} reply")
        side = as_messages(record.where, column, value, "assistant", strip=False)
        if side[-1]["role"] != "assistant":
            raise UsageError(f"{record.where}: '{column}' must end with a message from the assistant.")
        # Many files repeat the prompt inside both conversations.
        sides.append(side if side[0]["role"] != "assistant" else context + side)
        is_plain = is_plain and not _is_conversation(value)
    margin = find(record, ["margin"])[1]
    try:
        number = 0.0 if margin is None or margin == "" else float(margin)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{record.where}: the margin must be a finite number, but it is {margin!r:.60}.")
    return _Row(record.where, sides[0], sides[1], number, is_plain)


def _is_conversation(value: Any) -> bool:
    value = structured(value)
    return isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value)

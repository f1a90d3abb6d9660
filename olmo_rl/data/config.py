"""Which problems a run reads, and how they become prompts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.chat.renderer import PromptRenderer, parse_date
from olmo_rl.data.dataset import PromptDataset, take
from olmo_rl.data.rows import Row, read_rows
from olmo_rl.data.sources import check_source
from olmo_rl.data.templates import NamesNoFile, load_template
from olmo_rl.errors import UsageError
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class SourceConfig(Config):
    """One dataset of a mix."""

    path: str = field(metadata=holds(PathKind.DATA))
    """A file or folder, a hub dataset, a short name such as "aime2025", or "module:function" that returns rows."""
    fraction: float | None = None
    """The share of its rows to take, chosen at random. Above 1, rows repeat. By default, all."""
    count: int | None = None
    """How many rows to take, in place of `fraction`."""
    split: str | None = None
    """Of a hub dataset or a folder. By default its only one; else "train" for training and "test" for evaluation."""
    subset: str | None = None
    """The name of a hub dataset's configuration, such as "main"."""
    prompt_column: str | None = None
    """The column with the problem's text or messages, if its name is an unusual one."""
    answer_column: str | None = None
    """The column with the reference answer, if its name is an unusual one. A dot reaches into an object."""
    verifier: str | list[str] | None = None
    """The verifier of every row, or several, in place of what the rows name."""

    def validate(self) -> None:
        check_source(self.path)
        if self.fraction is not None and self.count is not None:
            raise UsageError(f"The source {self.path} has both a fraction and a count. Give one.")
        for name, amount in (("fraction", self.fraction), ("count", self.count)):
            if amount is not None and not 0 < amount < math.inf:
                raise UsageError(f"The {name} of the source {self.path} must be above 0, not {amount}.")


def as_source(source: str | SourceConfig) -> SourceConfig:
    return SourceConfig(source) if isinstance(source, str) else source


@dataclass
class PromptDatasetConfig(Config):
    """The problems to train on."""

    sources: list[str | SourceConfig] = field(default_factory=list, metadata=holds(PathKind.DATA))
    """The datasets to mix, each a path or a `SourceConfig`."""
    max_prompt_tokens: int = 2048
    """Longer prompts are skipped and counted."""
    chat_template: str | None = field(default=None, metadata=holds(PathKind.FILE, builtin=NamesNoFile()))
    """A built-in one such as "chatml_boxed", a Jinja file, or Jinja source. By default, the tokenizer's own."""
    system_prompt: str | None = None
    """Replaces each row's system message. "" removes it."""
    verifier: str | list[str] | None = None
    """The verifier, or several, of every source that sets none itself, in place of what the rows name."""
    seed: int = 0
    """Decides which rows a fraction or a count takes. The run's own seed decides their order."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """Values that the template reads, such as `{enable_thinking: false}`."""
    date: str | None = None
    """The day, as 2025-01-31, for a template that writes the date. By default, the day on which the run began."""
    add_bos: bool | None = None
    """True starts every prompt with BOS. False leaves that to the tokenizer's or a file's template. By default, a
    built-in template writes one, and so does a tokenizer that adds one to plain text."""

    def validate(self) -> None:
        if not self.sources:
            raise UsageError("There is no data: give --data, or list it under `sources`.")
        for source in self.sources:
            as_source(source).validate()
        if self.max_prompt_tokens < 1:
            raise UsageError(f"max_prompt_tokens must be at least 1, not {self.max_prompt_tokens}.")
        if self.seed < 0:
            raise UsageError(f"The data's seed must not be negative, but it is {self.seed}.")
        if self.date is not None:
            parse_date(self.date)
        load_template(self.chat_template)

    def renderer(self, tokenizer: Any) -> PromptRenderer:
        template = load_template(self.chat_template)
        return PromptRenderer(
            tokenizer, template, variables=self.template_variables, date=self.date, add_bos=self.add_bos
        )

    def build(self, tokenizer: Any, *, evaluation: bool = False) -> PromptDataset:
        """Reads and checks every row. `evaluation` makes "test" the default split."""
        self.validate()
        renderer = self.renderer(tokenizer)
        return PromptDataset(self._rows(evaluation), renderer, self.max_prompt_tokens, self.system_prompt)

    def _rows(self, evaluation: bool) -> Iterator[Row]:
        for number, source in enumerate(map(as_source, self.sources), 1):
            rows = read_rows(
                source.path,
                split=source.split,
                subset=source.subset,
                prompt_column=source.prompt_column,
                answer_column=source.answer_column,
                verifier=source.verifier or self.verifier,
                evaluation=evaluation,
            )
            for row in take(rows, source.fraction, source.count, self.seed):
                yield row if number == 1 else row._replace(id=f"{number}.{row.id}")

"""Which problems a run reads, and how they become prompts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config

from olmo_rl.chat.renderer import PromptRenderer, parse_date
from olmo_rl.data.dataset import Part, PromptDataset
from olmo_rl.data.in_memory import as_path, as_paths
from olmo_rl.data.mixing import MAX_REPEATED_ROWS, take
from olmo_rl.data.rows import Row, read_rows
from olmo_rl.data.sources import check_source
from olmo_rl.data.templates import NamesNoFile, load_template
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class SourceConfig(Config):
    """One dataset of a mix.

    SourceConfig("hard.csv", answer_column="city", verifier="exact", weight=0.25)
    """

    path: str = field(metadata=holds(PathKind.DATA))
    """A file or folder, a hub dataset, a short name such as "aime2025", or "module:function" that returns rows. From
    Python, also a list of dicts, a `datasets.Dataset` or a function. A hub name may end in `@revision`."""
    fraction: float | None = None
    """The share of its rows to take, chosen at random. Above 1, rows repeat. By default, all."""
    count: int | None = None
    """How many rows to take, in place of `fraction`."""
    split: str | None = None
    """Of a hub dataset or a folder: by default "train", or "test" for evaluation. Of a single file, by its `split`
    column: by default the file is read whole, with a warning if its splits are mixed."""
    subset: str | None = None
    """The name of a hub dataset's configuration, such as "main"."""
    prompt_column: str | None = None
    """The column with the problem's text or messages, if its name is an unusual one, or several: "context+question"."""
    answer_column: str | None = None
    """The column with the reference answer, if its name is an unusual one. A dot reaches into an object."""
    verifier: str | list[str] | None = None
    """The verifier of every row, or several, in place of what the rows name."""
    weight: float | None = None
    """Its share of the prompts, relative to the other sources' weights. The rows of the smaller sources repeat."""
    encoding: str | None = None
    """Of a text file, such as "windows-1250". By default, whichever Unicode encoding or Windows-1252 it is in."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_path(value) if name == "path" else value)

    def validate(self) -> None:
        check_source(self.path, subset=self.subset, encoding=self.encoding)
        if self.fraction is not None and self.count is not None:
            raise UsageError(f"The source {self.path} has both a fraction and a count. Give one.")
        for name, amount in (("fraction", self.fraction), ("count", self.count), ("weight", self.weight)):
            if amount is not None and not 0 < amount < math.inf:
                raise UsageError(f"The {name} of the source {self.path} must be above 0, not {amount}.")
        if (self.fraction or 0) > MAX_REPEATED_ROWS:
            raise UsageError(
                f"The fraction {self.fraction:g} of the source {self.path} would repeat its rows past the limit of "
                f"{MAX_REPEATED_ROWS:,}. Lower it: a run takes many epochs anyway."
            )


def as_source(source: str | SourceConfig) -> SourceConfig:
    return SourceConfig(source) if isinstance(source, str) else source


@dataclass
class PromptDatasetConfig(Config):
    """The problems to train on.

    PromptDatasetConfig(["math.parquet", SourceConfig("gsm8k", count=2000)], chat_template="chatml_boxed")
    PromptDatasetConfig([{"question": "2 + 3?", "answer": 5}])
    """

    sources: list[str | SourceConfig] = field(default_factory=list, metadata=holds(PathKind.DATA))
    """The datasets to mix, each a `SourceConfig` or what its `path` takes."""
    max_prompt_tokens: int = 2048
    """Longer prompts are skipped and counted."""
    chat_template: str | None = field(default=None, metadata=holds(PathKind.FILE, builtin=NamesNoFile()))
    """A built-in one such as "chatml_boxed", a Jinja file, or Jinja source. By default, the tokenizer's own."""
    system_prompt: str | None = None
    """Replaces each row's system message. "" removes it."""
    verifier: str | list[str] | None = None
    """The verifier, or several, of every source that sets none itself, in place of what the rows name."""
    seed: int = 0
    """Decides which rows a fraction, a count or a weight takes. The run's own seed decides their order."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """Values that the template reads, such as `{enable_thinking: false}`."""
    date: str | None = None
    """The day, as 2025-01-31, for a template that writes the date. By default, the day on which the run began."""
    add_bos: bool | None = None
    """True starts every prompt with BOS. False leaves that to the tokenizer's or a file's template. By default, a
    built-in template writes one, and so does a tokenizer that adds one to plain text."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_paths(value) if name == "sources" else value)

    def validate(self) -> None:
        check_field_types(self, "dataset")
        if not self.sources:
            raise UsageError("There is no data: give --data, or list it under `sources`.")
        for source in self.sources:
            as_source(source).validate()
        unweighted = [source.path for source in map(as_source, self.sources) if source.weight is None]
        if 0 < len(unweighted) < len(self.sources):
            raise UsageError(f"Some sources have a weight, and {unweighted[0]} has none. Give each one, or none.")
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
        parts = []
        for number, source in enumerate(map(as_source, self.sources), 1):
            parts.append(Part(source.path, self._rows(source, number, evaluation), source.weight))
        return PromptDataset(parts, self.renderer(tokenizer), self.max_prompt_tokens, self.system_prompt, self.seed)

    def _rows(self, source: SourceConfig, number: int, evaluation: bool) -> Iterator[Row]:
        rows = read_rows(
            source.path,
            split=source.split,
            subset=source.subset,
            encoding=source.encoding,
            prompt_column=source.prompt_column,
            answer_column=source.answer_column,
            verifier=source.verifier or self.verifier,
            evaluation=evaluation,
        )
        for row in take(rows, source.fraction, source.count, self.seed):
            yield row if number == 1 else row._replace(id=f"{number}.{row.id}")

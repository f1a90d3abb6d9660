"""Prompts by index, in memory that barely grows with their number."""

import hashlib
import json
import logging
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.templates import with_system_prompt
from olmo_rl.data.rows import Row
from olmo_rl.errors import UsageError
from olmo_rl.types import Prompt

log = logging.getLogger(__name__)


class _RowFile:
    """Rows in an unnamed temporary file, with their offsets in memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        for row in rows:
            self._offsets.append(self._offsets[-1] + self._file.write(json.dumps(row).encode()))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Row(*json.loads(os.pread(self._file.fileno(), end - start, start)))


def take(rows: Iterable[Row], fraction: float | None, count: int | None, seed: int) -> Iterator[Row]:
    """A seeded choice of rows, in their order. Beyond all of them, rows repeat under ids of their own."""
    if fraction is None and count is None:
        yield from rows
        return
    stored = _RowFile(rows)
    copies, extra = divmod(count or max(1, round((fraction or 0) * len(stored))), len(stored))
    chosen = np.sort(np.random.default_rng(seed).permutation(len(stored))[:extra])
    for copy in range(copies + 1):
        for index in range(len(stored)) if copy < copies else chosen:
            row = stored[index]
            yield row._replace(id=f"{row.id}+{copy}") if copy else row


class PromptDataset(Sequence[Prompt]):
    """The rows that fit the token limit. Each is tokenized when it is asked for."""

    def __init__(
        self, rows: Iterable[Row], renderer: PromptRenderer, max_prompt_tokens: int, system_prompt: str | None = None
    ) -> None:
        self.tokenizer = renderer.tokenizer
        self.max_prompt_tokens = max_prompt_tokens
        self.skipped = 0
        """How many prompts were too long."""
        self.verifier_rows: dict[str, str] = {}
        """The first row that names each verifier."""
        self.renderer = renderer
        self._system_prompt = system_prompt
        digest = hashlib.sha256(renderer.template.encode())
        if renderer.variables:
            digest.update(json.dumps(renderer.variables, sort_keys=True).encode())
        too_long = ""

        def fitting() -> Iterator[Row]:
            nonlocal too_long
            for row in rows:
                row = row._replace(messages=with_system_prompt(row.messages, system_prompt))
                for name in row.verifiers:
                    self.verifier_rows.setdefault(name, row.where)
                text = renderer.text(row.messages, row.where)
                # No token is shorter than a byte, so most prompts are known to fit without the tokenizer's help.
                if len(text.encode()) + 8 > max_prompt_tokens and (n := len(renderer.tokens(text))) > max_prompt_tokens:
                    self.skipped += 1
                    too_long = too_long or f"{row.where}, with {n:,}"
                    continue
                digest.update(json.dumps([row.id, row.messages, row.verifiers]).encode())
                yield row

        self._rows = _RowFile(fitting())
        self.fingerprint = digest.hexdigest()[:16]
        """Changes with the rows and the template, but not with a file's name or format."""
        limit = f"max_prompt_tokens={max_prompt_tokens} (the first is {too_long})"
        if not self._rows:
            raise UsageError(f"All {self.skipped:,} prompts are longer than {limit}. Raise the limit.")
        if self.skipped:
            log.warning(
                "Skipped %d of %d prompts for being longer than %s.", self.skipped, self.skipped + len(self), limit
            )

    @property
    def verifiers(self) -> set[str]:
        return set(self.verifier_rows)

    @property
    def prompting(self) -> dict[str, Any]:
        """The settings of a `PromptDatasetConfig` that prompts in this way on any day and from any folder."""
        return {
            "chat_template": self.renderer.template,
            "template_variables": self.renderer.variables,
            "system_prompt": self._system_prompt,
            "add_bos": self.renderer.add_bos,
            "date": self.renderer.date,
        }

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        row = self._rows[range(len(self))[index]]
        return Prompt(
            id=row.id,
            tokens=self.renderer.tokens(self.renderer.text(row.messages)),
            ground_truth=row.ground_truth,
            verifiers=tuple(row.verifiers),
            source=row.source,
            messages=tuple(row.messages),
            columns=row.columns,
            row_id=row.row_id,
        )

    def rows(self) -> Iterator[Row]:
        """Every row, without the cost of tokenizing it."""
        return (self._rows[index] for index in range(len(self)))

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """An epoch's shuffled indices. They depend on nothing else, so resuming needs only a position in them."""
        return np.random.default_rng([seed, epoch]).permutation(len(self))

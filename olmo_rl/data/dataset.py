"""Prompts by index, in memory that barely grows with their number."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.round_trip import check_round_trip
from olmo_rl.chat.templates import with_system_prompt
from olmo_rl.data.mixing import weighted_rows
from olmo_rl.data.row_file import RowFile
from olmo_rl.data.rows import Row
from olmo_rl.errors import UsageError
from olmo_rl.types import Prompt

log = logging.getLogger(__name__)

_ROUND_TRIP_ROWS = 8
"""How many of each source's prompts are decoded again, to see that the tokenizer keeps their text."""


class Part(NamedTuple):
    """One source of a mix."""

    name: str
    rows: Iterable[Row]
    weight: float | None = None


class PromptDataset(Sequence[Prompt]):
    """The rows that fit the token limit. Each is tokenized when it is asked for.

    dataset = PromptDatasetConfig(["problems.csv"]).build(load_tokenizer("tiny"))
    dataset[0].tokens
    """

    def __init__(
        self,
        parts: Sequence[Part],
        renderer: PromptRenderer,
        max_prompt_tokens: int,
        system_prompt: str | None = None,
        seed: int = 0,
    ) -> None:
        self.renderer = renderer
        self.tokenizer = renderer.tokenizer
        self.max_prompt_tokens = max_prompt_tokens
        self.skipped = 0
        """How many prompts were too long."""
        self.verifier_rows: dict[str, str] = {}
        """The first row that names each verifier."""
        self._system_prompt = system_prompt
        self._first_skipped = ""
        self._most_tokens = array("i")
        """For each stored row, a number that its tokens do not exceed."""
        self._sizes = [0] * len(parts)

        # Runs resume only on the same fingerprint, so a setting joins it only where it is not at its default.
        self._digest = hashlib.sha256(renderer.template.encode())
        if renderer.variables:
            self._digest.update(json.dumps(renderer.variables, sort_keys=True).encode())
        self._rows = RowFile(self._fitting(parts))
        self._report_skipped()
        self._epoch: np.ndarray | None = None
        """Under weights, each prompt's stored row, and which copy of that row it is."""
        weights = [part.weight for part in parts if part.weight is not None]
        if weights:
            self._epoch = weighted_rows([part.name for part in parts], self._sizes, weights, seed)
            self._digest.update(self._epoch.tobytes())
        self.fingerprint = self._digest.hexdigest()[:16]
        """Changes with the rows and the template, but not with a file's name or format."""

    @property
    def verifiers(self) -> set[str]:
        return set(self.verifier_rows)

    @property
    def prompting(self) -> dict[str, Any]:
        """The settings of a `PromptDatasetConfig` that prompts in this way on any day and from any folder."""
        return self.renderer.settings | {"system_prompt": self._system_prompt}

    def __len__(self) -> int:
        return len(self._rows if self._epoch is None else self._epoch)

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        row = self._row(range(len(self))[index])
        return Prompt(
            id=row.id,
            tokens=self._tokens(row),
            ground_truth=row.ground_truth,
            verifiers=tuple(row.verifiers),
            source=row.source,
            messages=tuple(row.messages),
            columns=row.columns,
            row_id=row.row_id,
        )

    def rows(self) -> Iterator[Row]:
        """Every row, without the cost of tokenizing it."""
        return (self._row(index) for index in range(len(self)))

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """An epoch's shuffled indices. They depend on nothing else, so resuming needs only a position in them."""
        return np.random.default_rng([seed, epoch]).permutation(len(self))

    def warn_past_context(self, context: int, max_tokens: int) -> None:
        """Warns if some prompt and a reply of `max_tokens` do not fit in a model's `context` positions."""
        most_tokens = np.asarray(self._most_tokens)
        for index in np.argsort(-most_tokens, kind="stable"):
            if int(most_tokens[index]) + max_tokens <= context:
                return
            row = self._rows[index]
            length = len(self._tokens(row))
            if length + max_tokens > context:
                log.warning(
                    f"A prompt of {length} tokens ({row.where}) and a reply of up to max_tokens={max_tokens} exceed "
                    f"the model's context of {context} positions (max_position_embeddings). Past them it writes "
                    "nonsense: lower max_tokens or max_prompt_tokens."
                )
                return

    def _row(self, index: int) -> Row:
        if self._epoch is None:
            return self._rows[index]
        stored, copy = self._epoch[index]
        row = self._rows[stored]
        return row._replace(id=f"{row.id}*{copy}") if copy else row

    def _tokens(self, row: Row) -> tuple[int, ...]:
        return self.renderer.tokens(self.renderer.text(row.messages, row.where))

    def _fitting(self, parts: Sequence[Part]) -> Iterator[Row]:
        for number, part in enumerate(parts):
            for row in part.rows:
                row = row._replace(messages=with_system_prompt(row.messages, self._system_prompt))
                for name in row.verifiers:
                    self.verifier_rows.setdefault(name, row.where)
                text = self.renderer.text(row.messages, row.where)
                # No token is shorter than a byte, so most prompts are known to fit without the tokenizer's help.
                most_tokens = len(text.encode()) + 8
                if most_tokens > self.max_prompt_tokens:
                    most_tokens = len(self.renderer.tokens(text))
                if most_tokens > self.max_prompt_tokens:
                    self.skipped += 1
                    self._first_skipped = self._first_skipped or f"{row.where}, with {most_tokens:,}"
                    continue
                if self._sizes[number] < _ROUND_TRIP_ROWS:
                    check_round_trip(self.tokenizer, row.messages[-1]["content"], row.where)
                self._sizes[number] += 1
                self._most_tokens.append(most_tokens)
                self._digest.update(json.dumps([row.id, row.messages, row.verifiers]).encode())
                yield row

    def _report_skipped(self) -> None:
        limit = f"max_prompt_tokens={self.max_prompt_tokens} (the first is {self._first_skipped})"
        if not self._rows:
            raise UsageError(f"All {self.skipped:,} prompts are longer than {limit}. Raise the limit.")
        if self.skipped:
            total = self.skipped + len(self._rows)
            log.warning("Skipped %d of %d prompts for being longer than %s.", self.skipped, total, limit)

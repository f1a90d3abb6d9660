"""The samples being generated, one a row, as arrays: a decode step does no Python work for each of them."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from olmo_rl.engines.embedded.adapters import Adapter
from olmo_rl.engines.embedded.cache import PAGE, PagedCache, pages_for
from olmo_rl.engines.protocol import Request
from olmo_rl.engines.top_tokens import TopTokenLog
from olmo_rl.types import Completion


@dataclass(eq=False)
class Job:
    """A request inside the engine. Each unfinished sample is either in a row or in `waiting`."""

    request: Request
    completions: list[Completion]
    """Out of date for the samples that are in a row."""
    waiting: list[int]
    result: Future[tuple[Completion, ...]] = field(default_factory=Future)
    adapter: Adapter | None = None
    top_tokens: TopTokenLog | None = None

    @property
    def session(self) -> str | None:
        """A cache serves only the adapter that computed it."""
        session, adapter = self.request.session, self.request.adapter
        return session if session is None or adapter is None else f"{session} {adapter}"


class Rows:
    """Samples of a request whose tokens are the same so far are computed once: by their leader, the first of them.

    Only leaders hold pages, exactly those of their first `cached` tokens.
    """

    def __init__(self, count: int, cache: PagedCache) -> None:
        self.count, self.cache = count, cache
        self.order = np.zeros(0, np.int64)
        """The rows in use: urgent ones first, then by admission. No result depends on a row's own number."""
        self.samples: dict[int, tuple[Job, int]] = {}
        self.leader, self.seed, self.prompt_length, self.length, self.limit, self.cached = np.zeros(
            (6, count), np.int64
        )
        self.temperature, self.top_p = np.zeros((2, count))
        self.top_k, self.top_count = np.zeros((2, count), np.int64)
        """How many of the likeliest tokens a row draws from, and how many it reports. 0 is off."""
        self.adapter = np.zeros(count, np.int64)
        """Rows have the same number here if they have the same adapter."""
        self.urgent, self.has_stop_strings = np.zeros((2, count), bool)
        self.stale = np.zeros(count, bool)
        """Whether older weights computed some of the row's cache, so that no new request may share it."""
        self.tokens, self.versions, self.stop_tokens = (np.zeros((count, 0), np.int64) for _ in range(3))
        self.logprobs = np.zeros((count, 0))
        self.routes: list[list[bytes]] = [[] for _ in range(count)]
        self.table = np.zeros((count, 0), np.int32)

    @property
    def leaders(self) -> np.ndarray:
        return self.order[self.leader[self.order] == self.order]

    def add(self, job: Job, indices: list[int]) -> None:
        request, sampling = job.request, job.request.sampling
        start = len(request.prompt)
        limit = start + sampling.max_tokens
        self.tokens, self.versions, self.logprobs = (
            _widen(a, limit) for a in (self.tokens, self.versions, self.logprobs)
        )
        self.table = _widen(self.table, pages_for(limit))
        self.stop_tokens = _widen(self.stop_tokens, len(sampling.stop_tokens), fill=-1)

        rows = [row for row in range(self.count) if row not in self.samples][: len(indices)]
        leaders: dict[tuple[int, ...], int] = {}
        for row, index in zip(rows, indices, strict=True):
            part = job.completions[index]
            end = start + len(part.tokens)
            self.samples[row] = job, index
            self.leader[row] = leaders.setdefault(tuple(part.tokens), row)
            self.seed[row], self.length[row] = request.seeds[index], end
            self.tokens[row, :end] = (*request.prompt, *part.tokens)
            self.logprobs[row, start:end], self.versions[row, start:end] = part.logprobs, part.versions
            self.routes[row] = list(part.routes_of_all_tokens())
        self.prompt_length[rows], self.limit[rows], self.cached[rows], self.stale[rows] = start, limit, 0, False
        self.temperature[rows], self.top_p[rows] = sampling.temperature, sampling.top_p
        self.top_k[rows], self.top_count[rows] = request.top_k or 0, request.top_logprobs
        self.adapter[rows] = id(job.adapter)
        self.urgent[rows], self.has_stop_strings[rows] = request.urgent, bool(sampling.stop_strings)
        self.stop_tokens[rows] = -1
        self.stop_tokens[rows, : len(sampling.stop_tokens)] = sampling.stop_tokens
        place = int(self.urgent[self.order].sum()) if request.urgent else len(self.order)
        self.order = np.insert(self.order, place, rows)

    def save(self, row: int, finish: Literal["stop", "length"] | None = None) -> None:
        """Brings the row's completion in its job up to date."""
        job, index = self.samples[row]
        span = slice(self.prompt_length[row], self.length[row])
        tokens, logprobs, versions = (tuple(a[row, span].tolist()) for a in (self.tokens, self.logprobs, self.versions))
        routes = tuple(self.routes[row]) if any(self.routes[row]) else ()
        job.completions[index] = Completion(tokens, logprobs, versions, finish, routes)

    def remove(self, row: int) -> tuple[Job, int]:
        """Frees a row. Its followers, if any, must go too."""
        self.cache.release(self.table[row, : pages_for(self.cached[row])])
        self.order = self.order[self.order != row]
        return self.samples.pop(row)

    def branch(self, row: int, source: int, length: int) -> None:
        """Starts a row that has no cache from the first `length` cached tokens of another."""
        self.start_from(row, self.table[source], length)
        self.stale[row] = self.stale[source]

    def start_from(self, row: int, pages: np.ndarray, length: int) -> None:
        """The same from pages that the current weights computed."""
        pages = pages[: pages_for(length)]
        self.cache.share(pages)
        self.table[row, : len(pages)] = pages
        self.cached[row], self.stale[row] = length, False

    def longest_match(self, row: int, others: np.ndarray, lengths: np.ndarray) -> tuple[int, int]:
        """Which of `others` begins most like the row within its first `lengths` tokens, and for how many tokens."""
        if not len(others):
            return row, 0
        width = self.length[row] - 1  # The last token is always computed: its logits are needed.
        same = np.logical_and.accumulate(self.tokens[others, :width] == self.tokens[row, :width], axis=1)
        matches = np.minimum(same.sum(1), lengths)
        return int(others[matches.argmax()]), int(matches.max())

    def pages_needed(self, rows: np.ndarray, counts: np.ndarray) -> int:
        """At most how many pages `extend` would take."""
        added = pages_for(self.cached[rows] + counts) - pages_for(self.cached[rows])
        return int(added.sum()) + len(self._on_shared_page(rows))

    def extend(self, rows: np.ndarray, counts: np.ndarray) -> None:
        """Gives each row pages of its own for `counts` more tokens, which the caller then computes."""
        for row in self._on_shared_page(rows):
            column = self.cached[row] // PAGE
            self.table[row, column] = self.cache.writable(int(self.table[row, column]))
        held, wanted = pages_for(self.cached[rows]), pages_for(self.cached[rows] + counts)
        columns = np.arange(wanted.max())
        which, column = np.nonzero((held[:, None] <= columns) & (columns < wanted[:, None]))
        self.table[rows[which], column] = self.cache.allocate(len(which))
        self.cached[rows] += counts

    def _on_shared_page(self, rows: np.ndarray) -> np.ndarray:
        rows = rows[self.cached[rows] % PAGE > 0]
        return rows[self.cache.users[self.table[rows, self.cached[rows] // PAGE]] > 1]

    def append(self, rows: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray, version: int) -> None:
        """Adds a token to each row. A follower that drew another token than its leader leaves it."""
        ends = self.length[rows]
        self.tokens[rows, ends], self.logprobs[rows, ends], self.versions[rows, ends] = tokens, logprobs, version
        self.length[rows] += 1
        before = self.leader[rows]
        _, first, kind = np.unique(before << 32 | tokens, return_index=True, return_inverse=True)
        self.leader[rows] = rows[first][kind]
        for index in first[rows[first] != before[first]]:
            self.branch(rows[index], before[index], self.cached[before[index]])


def _widen(array: np.ndarray, width: int, fill: int = 0) -> np.ndarray:
    missing = width - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing)], constant_values=fill) if missing > 0 else array

"""The caches of finished turns, kept until their episodes' next turns come or the room is needed."""

from dataclasses import dataclass

import numpy as np

from olmo_rl.engines.embedded.cache import PagedCache


@dataclass(frozen=True, eq=False)
class ParkedTurn:
    tokens: np.ndarray
    pages: np.ndarray


class ParkedTurns:
    """Only a request of the same session reuses a turn, so one without a session never depends on what ran before."""

    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._by_session: dict[str, list[ParkedTurn]] = {}  # The least recently used comes first.
        self._holders = np.zeros_like(cache.users)

    @property
    def spare_pages(self) -> int:
        """How many pages nothing else uses."""
        if not self._by_session:
            return 0
        return int(np.count_nonzero((self._holders > 0) & (self._holders == self._cache.users)))

    def park(self, session: str, tokens: np.ndarray, pages: np.ndarray) -> None:
        self._cache.share(pages)
        self._holders[pages] += 1
        kept = []
        for earlier in self._by_session.pop(session, ()):
            if _common_length(earlier.tokens, tokens) == len(earlier.tokens):
                self._release(earlier)  # The new one holds all of it.
            else:
                kept.append(earlier)
        self._by_session[session] = [*kept, ParkedTurn(tokens.copy(), pages.copy())]

    def longest_match(self, session: str | None, tokens: np.ndarray) -> tuple[np.ndarray, int]:
        """The pages of the session's turn that begins most like `tokens`, and for how many tokens."""
        pages, longest = np.zeros(0, np.int32), 0
        for turn in self._by_session.get(session or "", ()):
            if (length := _common_length(turn.tokens, tokens)) > longest:
                pages, longest = turn.pages, length
        return pages, longest

    def drop_oldest(self) -> bool:
        """Frees one session's turns. False if there is none."""
        if not self._by_session:
            return False
        for turn in self._by_session.pop(next(iter(self._by_session))):
            self._release(turn)
        return True

    def drop_all(self) -> None:
        while self.drop_oldest():
            pass

    def _release(self, turn: ParkedTurn) -> None:
        self._cache.release(turn.pages)
        self._holders[turn.pages] -= 1


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

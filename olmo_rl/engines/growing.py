"""A completion that is still being drawn."""

from array import array
from dataclasses import dataclass
from typing import Literal, Self

from olmo_rl.store.packed import packed
from olmo_rl.types import Completion


@dataclass(slots=True)
class GrowingCompletion:
    tokens: "array[int]"
    logprobs: "array[float]"
    versions: "array[int]"
    finish: Literal["stop", "length"] | None
    routes: list[bytes]

    @classmethod
    def copy_of(cls, completion: Completion, start: int = 0) -> Self:
        """Its tokens from `start` on."""
        return cls(
            array("q", completion.tokens[start:]),
            array("d", completion.logprobs[start:]),
            array("q", completion.versions[start:]),
            completion.finish,
            list(completion.routes[start:]),
        )

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)

    def extend(self, later: "GrowingCompletion") -> None:
        if later.routes:
            self.set_routes(len(self.tokens), later.routes)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.versions += later.versions
        self.finish = later.finish

    def set_routes(self, start: int, routes: list[bytes]) -> None:
        """Of the tokens from `start` on. Any before it that have none stay unknown."""
        self.routes += [b""] * (start - len(self.routes))
        self.routes[start:] = routes

    def so_far(self) -> Completion:
        """A copy, which later tokens do not change."""
        return packed(Completion(self.tokens, self.logprobs, self.versions, self.finish, self.routes))  # type: ignore[arg-type]

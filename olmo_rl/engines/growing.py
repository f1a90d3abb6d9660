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

    @classmethod
    def copy_of(cls, completion: Completion, start: int = 0) -> Self:
        """Its tokens from `start` on."""
        return cls(
            array("q", completion.tokens[start:]),
            array("d", completion.logprobs[start:]),
            array("q", completion.versions[start:]),
            completion.finish,
        )

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)

    def extend(self, later: "GrowingCompletion") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.versions += later.versions
        self.finish = later.finish

    def so_far(self) -> Completion:
        """A copy, which later tokens do not change."""
        return packed(Completion(self.tokens, self.logprobs, self.versions, self.finish))  # type: ignore[arg-type]

"""What a verifier is given, and what it answers: a score, or a fault. A fault is never a score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FaultKind = Literal["timeout", "crash", "error"]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One completion, with all that is known of its problem.

    Attempt("The answer is 4.", ground_truth="4", columns={"level": 1})
    """

    completion: str
    """The reply's text, with no prompt and no stop token."""
    ground_truth: Any = None
    truncated: bool = False
    """Whether the token limit ended the reply."""
    messages: Sequence[Mapping[str, str]] = ()
    """The prompt."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns."""
    opened_thinking: bool = False
    """Whether the prompt ended inside a <think> block, so that the reply begins there."""

    @property
    def tagged_completion(self) -> str:
        """The reply, after the <think> tag that the prompt wrote for it, if it wrote one."""
        return "<think>" + self.completion if self.opened_thinking else self.completion


@dataclass(frozen=True, slots=True)
class Score:
    """A verdict. Its named parts are stored with the episode and logged, but only `value` is trained on.

    Score(0.9, parts={"right": 1.0, "length": -0.1}, correct=True)
    """

    value: float
    parts: Mapping[str, float] = field(default_factory=dict)
    correct: bool | None = None
    """Whether the problem is solved. By default, whether `value` is at least 1."""


@dataclass(frozen=True, slots=True)
class Fault:
    """No verdict. The sample gets no loss, and has no part in its group's mean.

    Fault("The compiler service is down.")
    """

    reason: str
    kind: FaultKind = "error"
    """The metric that counts it."""


class Verifier:
    """A verifier that keeps something open, such as a client. A plain function serves where there is nothing to keep.

    It runs in a process of its own, where many calls of `verify` are under way at once.

        class Remote(Verifier):
            async def start(self):
                self.client = httpx.AsyncClient(base_url="http://127.0.0.1:8000")

            async def verify(self, attempt):
                reply = await self.client.post("/grade", json={"text": attempt.completion})
                return Score(reply.json()["score"]) if reply.is_success else Fault(reply.text)
    """

    async def start(self) -> None:
        """Runs once in each process, before the first sample."""

    async def verify(self, attempt: Attempt) -> Score | Fault:
        """An exception counts as a `Fault`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Runs when the run ends in order."""


@dataclass(frozen=True, slots=True)
class Exhausted:
    """The completion itself used up a built-in verifier's time or memory, so it is wrong."""

    reason: str
    kind: FaultKind


@dataclass(frozen=True, slots=True)
class Unusable:
    """The verifier returned something that is no score, such as NaN. That is a bug, which stops the run."""

    reason: str


ABSTAINED = Fault("It returned None.")

Verdict = Score | Fault | Exhausted | Unusable


class GroupVerifier:
    """What the scorer holds for each name: it takes a group at a time, on the scorer's event loop, and never blocks."""

    decides_correct = True
    """False for a matter of taste, such as a judge's or a reward model's."""
    is_users = False
    """A user's code that keeps failing is taken to be broken."""

    def check_row(self, ground_truth: Any, columns: Mapping[str, Any]) -> None:
        """Raises ValueError for a row that could never be graded."""

    def check_machine(self) -> None:
        """Raises UsageError if it cannot run here."""

    async def start(self) -> None: ...

    async def verify_group(self, attempts: Sequence[Attempt]) -> Sequence[Verdict]:
        raise NotImplementedError

    async def close(self) -> None: ...

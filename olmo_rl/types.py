"""The small, frozen values that every layer shares. Text is for templates and verifiers; the rest is token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch

NON_FINITE_LOGPROB = "non-finite log-prob"
"""The `Episode.masked` of a sample that its engine spoiled."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """One problem, ready for an engine and a verifier."""

    id: str
    """Unique in its dataset, and the same at every load."""
    tokens: tuple[int, ...]
    ground_truth: Any = None
    """Any JSON value."""
    verifiers: tuple[str, ...] = ("math",)
    source: str = ""
    """The dataset's label in metrics and reports."""
    messages: tuple[Mapping[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class Completion:
    """Sampled tokens, each with the log-probability it was drawn with and the weight version that drew it."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    versions: Sequence[int] = ()
    finish: Literal["stop", "length"] | None = None
    """None while unfinished. The token that ends a completion, or completes a stop string, is its last."""

    @property
    def truncated(self) -> bool:
        return self.finish == "length"


@dataclass(frozen=True, slots=True)
class Episode:
    """A scored completion."""

    completion: Completion
    text: str
    reward: float
    correct: bool = False
    verifier_reward: float = 0.0
    """The verifiers' part of the reward, before length and truncation penalties."""
    masked: str | None = None
    """Why the episode gets no loss, if so."""
    fault: Literal["timeout", "crash", "error"] | None = None
    """How its verifier failed, if so."""


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes of one prompt, which advantages compare with each other."""

    id: int
    """Counts admissions over the whole run."""
    epoch: int
    prompt: Prompt
    episodes: tuple[Episode, ...]

    def sample_id(self, index: int) -> str:
        return f"{self.id}.{index}"


@dataclass(frozen=True, slots=True)
class Datum:
    """One training sequence, in Tinker's shape: position i reads `model_input[:i + 1]` and predicts target i."""

    model_input: Sequence[int]
    loss_fn_inputs: Mapping[str, Any]
    """`target_tokens` and the loss's own per-token values, each as long as `model_input`."""
    first_target: int = 0
    """Earlier positions are context only: no loss, a log-prob of 0, and computed once for data that share them."""
    id: str | None = None
    """The name under which the witness records this sequence."""


@dataclass(frozen=True, slots=True)
class Visit:
    """What one backward pass saw of one sample."""

    sample: str
    tokens: int
    mass: float
    """The sum of the absolute gradients of its log-probs."""
    checksum: int
    rank: int


class Weights(Protocol):
    """A model's parameters under their Hugging Face names. A tied head appears once, as the embedding."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor's name and whole shape, in the order of `tensors`."""

    def tensors(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Whole tensors, one at a time; they may be views of live parameters.

        Sharded weights are gathered on the way, so every learner rank must run the iterator to its end, once.
        """

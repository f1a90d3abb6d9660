"""The small, frozen values that every layer shares. Text is for templates and verifiers; the rest is token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch

NON_FINITE_LOGPROB = "non-finite log-prob"
"""The `Episode.masked` of a sample that its engine spoiled."""

NO_VERDICT = "no verdict"
"""The `Episode.masked` of a sample that could not be scored, as when its verifier was down."""

ENV_REWARD = "env"
"""The name, in `Episode.parts`, of all that its environment gave."""

ENV_FAULT = "fault"
"""The role of the message that ends a transcript whose environment failed."""

Message = Mapping[str, Any]
"""Has a `role` and a `content`, both text."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """One problem, ready for an engine and a verifier.

    Prompt("sum-1", tuple(tokenizer.encode("2 + 3 =")), ground_truth="5", verifiers=("math",))
    """

    id: str
    """Unique in its dataset, and the same at every load."""
    tokens: tuple[int, ...]
    ground_truth: Any = None
    """Any JSON value."""
    verifiers: tuple[str, ...] = ("math",)
    source: str = ""
    """The dataset's label in metrics and reports."""
    messages: tuple[Mapping[str, str], ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's other columns, as JSON values, for verifiers and environments that ask for one by name."""
    row_id: str | None = None
    """The row's own `id`, if it has one, by which its rollouts can be joined to the data."""


@dataclass(frozen=True, slots=True)
class Completion:
    """Sampled tokens, each with the log-probability it was drawn with and the weight version that drew it.

    Completion(tokens=(20, 0), logprobs=(-0.7, -0.1), versions=(3, 4), finish="stop")  # An update came in between.
    """

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    versions: Sequence[int] = ()
    finish: Literal["stop", "length"] | None = None
    """None while unfinished. The token that ends a completion, or completes a stop string, is its last."""
    routes: Sequence[bytes] = ()
    """Under routing replay: the experts that each token was predicted with, a byte each, layer after layer.

    A token's route is unknown if it is empty, or past the end.
    """

    def routes_of_all_tokens(self) -> tuple[bytes, ...]:
        return (*self.routes, *[b""] * (len(self.tokens) - len(self.routes)))

    @property
    def truncated(self) -> bool:
        return self.finish == "length"


@dataclass(frozen=True, slots=True)
class Turn:
    """One reply of the policy, and what the environment added after it.

    turns = (Turn(sampled=12, added=tool_result_tokens), Turn(sampled=5))  # Of a completion of 17 tokens.
    """

    sampled: int
    """How many of the episode's sampled tokens are this turn's. They follow those of the earlier turns."""
    added: Sequence[int] = ()
    """The environment's tokens, which the next turn reads. They get no loss."""
    kept: int | None = None
    """Where a template rewrites history: how many tokens of the context so far stay ahead of `added`. None is all."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Tokens as the model read them in one context, and where among them it sampled."""

    tokens: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]
    """The start and end, in `tokens`, of each reply that was sampled in this context."""
    first_sampled: int
    """The place of its first sampled token in the episode's `completion`."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One scored attempt at a prompt: a single reply, or several turns with an environment.

    for sequence in episode.sequences(group.prompt.tokens):
        replies = [sequence.tokens[start:end] for start, end in sequence.spans]
    """

    completion: Completion
    """All that the policy sampled, turn after turn, without the environment's tokens."""
    text: str
    reward: float
    correct: bool = False
    verifier_reward: float = 0.0
    """The verifiers' part of the reward, before length and truncation penalties."""
    masked: str | None = None
    """Why the episode gets no loss, if so."""
    fault: Literal["timeout", "crash", "error"] | None = None
    """How its verifier failed, if so."""
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Each verifier's score and its named parts, unweighted, as in {"math": 1.0, "mine/length": 0.5}."""
    turns: tuple[Turn, ...] = ()
    """How the completion divides into turns. Empty stands for one turn with nothing added."""
    transcript: tuple[Message, ...] = field(default=(), hash=False)
    """With `turns`: the policy's replies and what answered them, as text. `text` is then the last reply."""
    env_state: str | None = None
    """Only in a snapshot, for an episode under way: what its environment saved after the last turn, as JSON."""

    @property
    def has_reward(self) -> bool:
        """Without one, the episode has no part in its group's mean, in the filter or in mean rewards."""
        return self.masked != NO_VERDICT

    def sequences(self, prompt: Sequence[int]) -> list[TokenSequence]:
        """The contexts that this episode was sampled in: one, and one more for each turn that rewrote history."""
        sequences = []
        context = list(prompt)
        spans: list[tuple[int, int]] = []
        first_sampled = taken = 0
        for turn in self.turns or (Turn(len(self.completion.tokens)),):
            spans.append((len(context), len(context) + turn.sampled))
            context += self.completion.tokens[taken : taken + turn.sampled]
            taken += turn.sampled
            if turn.kept is not None and turn.kept < len(context):
                sequences.append(TokenSequence(tuple(context), tuple(spans), first_sampled))
                del context[turn.kept :]
                spans, first_sampled = [], taken
            context += turn.added
        if spans:
            # No turn read what the environment added after the last reply.
            sequences.append(TokenSequence(tuple(context[: spans[-1][1]]), tuple(spans), first_sampled))
        return sequences


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes of one prompt, which advantages compare with each other.

    rewards = [episode.reward for episode in group.episodes if episode.has_reward]
    """

    id: int
    """Counts admissions over the whole run."""
    epoch: int
    prompt: Prompt
    episodes: tuple[Episode, ...]

    def sample_id(self, index: int) -> str:
        return f"{self.id}.{index}"


@dataclass(frozen=True, slots=True)
class Datum:
    """One training sequence, in Tinker's shape: position i reads `model_input[:i + 1]` and predicts target i.

    Datum([1, 2, 3], {"target_tokens": [2, 3, 4], "weights": [0, 1, 1]})
    """

    model_input: Sequence[int]
    loss_fn_inputs: Mapping[str, Any]
    """`target_tokens` and the loss's own per-token values, each as long as `model_input`.

    For several targets at each position, as in top-k distillation, give all of them the shape (positions, targets).
    """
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
    """Of the positions that carry a loss, and the tokens that they predict."""
    rank: int
    context_checksum: int | None = None
    """Of the tokens that the model read, and their positions. Records of format 1 have none."""
    held_back: int | None = None
    """How many tokens with an advantage the loss clipped or masked. Records of format 1 do not say."""


class Weights(Protocol):
    """A model's parameters under their Hugging Face names. A tied head appears once, as the embedding."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor's name and whole shape, in the order of `tensors`."""

    def tensors(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Whole tensors, one at a time; they may be views of live parameters.

        Sharded weights are gathered on the way, so every learner rank must run the iterator to its end, once.
        """

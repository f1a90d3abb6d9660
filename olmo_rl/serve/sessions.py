"""What the server remembers of each living client."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field

from olmo_rl.errors import UsageError
from olmo_rl.serve.checkpoints import RunRecord
from olmo_rl.serve.config import Limits
from olmo_rl.serve.ordering import CallOrder


@dataclass(slots=True)
class SamplerWeights:
    """What a sampling client samples from. A model's `inflight` samplers share one, which each such save moves on."""

    adapter: str | None = None
    """Its key in the scratch folder, or None for the base model."""
    path: str | None = None
    """The checkpoint that it was made from, if any."""


@dataclass
class TrainingModel:
    run: RunRecord
    calls: CallOrder
    inflight: SamplerWeights = field(default_factory=SamplerWeights)


@dataclass
class Session:
    """A `ServiceClient`. The id of everything that it makes begins with its own and a colon."""

    id: str
    heard_at: float = field(default_factory=time.monotonic)
    models: dict[str, TrainingModel] = field(default_factory=dict)
    creations: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """By the model that each was to make, whether it did or not."""
    samplers: dict[str, SamplerWeights] = field(default_factory=dict)
    samples: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """The requests under way."""


class Sessions:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._living: dict[str, Session] = {}

    def open(self) -> Session:
        if len(self._living) >= self._limits.sessions:
            raise UsageError(
                f"The server has {len(self._living)} clients, all that its limits.sessions allows. Close one."
            )
        session = Session(uuid.uuid4().hex)
        self._living[session.id] = session
        return session

    def find(self, some_id: str) -> Session | None:
        """The owner of a session's, a model's, a sampler's or a result's id. Asking is a sign of its life."""
        session = self._living.get(some_id.partition(":")[0])
        if session is not None:
            session.heard_at = time.monotonic()
        return session

    def owner(self, some_id: str) -> Session:
        session = self.find(some_id)
        if session is None:
            raise UsageError(
                f"This client's session has ended: it was closed, it was silent for {self._limits.silence_seconds:g} "
                "s, or the server has restarted. Make a new ServiceClient, and go on from a checkpoint."
            )
        return session

    def model(self, model_id: str) -> TrainingModel:
        model = self.owner(model_id).models.get(model_id)
        if model is None:
            raise UsageError(f"This session has no model '{model_id}'.")
        return model

    def sampler(self, sampler_id: str) -> SamplerWeights:
        weights = self.owner(sampler_id).samplers.get(sampler_id)
        if weights is None:
            raise UsageError(f"This session has no sampler '{sampler_id}'.")
        return weights

    def silent(self) -> list[Session]:
        earliest = time.monotonic() - self._limits.silence_seconds
        return [session for session in self._living.values() if session.heard_at < earliest]

    def excuse_silence(self) -> None:
        """After the server itself stood still, as on a laptop that slept, and so could hear nobody."""
        for session in self._living.values():
            session.heard_at = time.monotonic()

    def remove(self, session: Session) -> None:
        del self._living[session.id]

"""All that the routes share."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.nn.config import LoraConfig
from olmo_rl.notices import NOTICE
from olmo_rl.serve.checkpoints import CheckpointStore
from olmo_rl.serve.config import Limits
from olmo_rl.serve.results import Results
from olmo_rl.serve.scratch import Scratch
from olmo_rl.serve.served_model import ServedModel
from olmo_rl.serve.sessions import Session, Sessions
from olmo_rl.serve.turns import Turns
from olmo_rl.serve.worker import Worker
from olmo_rl.store.origin import Origin

log = logging.getLogger(__name__)

_STANDSTILL_SECONDS = 10.0


@dataclass
class Backend:
    model: ServedModel
    origin: Origin
    """With the fingerprint of the base model's weights."""
    limits: Limits
    turns: Turns
    store: CheckpointStore
    scratch: Scratch
    results: Results
    sessions: Sessions
    open_models: set[str] = field(default_factory=set)
    """Those that take memory in the learner, or are about to."""
    _endings: set[asyncio.Task[None]] = field(default_factory=set)
    commits: set[asyncio.Task[None]] = field(default_factory=set)
    """The saves that are being made whole. The server waits for them as it stops."""
    _looked_at: float = field(default_factory=time.monotonic)

    def check_adapter(self, lora: LoraConfig) -> None:
        if not 1 <= lora.rank <= self.limits.lora_rank:
            raise UsageError(f"The rank must be from 1 to {self.limits.lora_rank} (limits.lora_rank), not {lora.rank}.")
        if not (lora.attention or lora.mlp or lora.unembedding):
            raise UsageError("There is nothing to train: turn on train_attn, train_mlp or train_unembed.")
        if lora.mlp and self.model.has_experts:
            raise UsageError(f"LoRA cannot adapt the experts of '{self.model.name}'. Pass train_mlp=False.")

    async def before_stopping(self, commit: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(commit)
        self.commits.add(task)
        task.add_done_callback(self.commits.discard)
        await asyncio.shield(task)

    def end_session(self, session: Session) -> asyncio.Task[None]:
        """Frees all that it holds, once the training calls that it has made are done: one may be a save."""
        self.sessions.remove(session)
        task = asyncio.create_task(self._free(session))
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        return task

    def end_silent_sessions(self) -> None:
        """Call it every second or so."""
        before, self._looked_at = self._looked_at, time.monotonic()
        if self._looked_at - before > _STANDSTILL_SECONDS:
            self.sessions.excuse_silence()
        for session in self.sessions.silent():
            log.log(NOTICE, "Session %s has gone silent, and is freed. Its checkpoints stay.", session.id)
            self.end_session(session)

    async def _free(self, session: Session) -> None:
        tasks = [*session.samples.values(), *session.creations.values()]
        for request_id in list(session.samples):
            self.results.cancel(request_id, "The sampler's session has ended.")
        await asyncio.gather(*tasks, return_exceptions=True)
        for model_id, model in session.models.items():
            await model.calls.drained()
            await self.turns.learn(Worker.drop, model_id)
            self.open_models.discard(model_id)
        self.scratch.drop_session(session.id)

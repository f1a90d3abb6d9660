"""The links between the learner and the engines: they start, agree with it, and follow an update."""

import asyncio
from collections.abc import Sequence

import numpy as np
import torch

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.distributed.control import ControlGroup
from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import RunError
from olmo_rl.learner.core import Learner
from olmo_rl.nn.hub import model_folder
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.processes.background import BackgroundLoop
from olmo_rl.run.config import RunConfig
from olmo_rl.types import Completion, Datum

REPLY_TOKENS = 16
UPDATE_RATE = 1e-4
"""Far above a run's, so that one step shows in bfloat16."""
_FLOAT32_GAP, _BFLOAT16_GAP = 2e-3, 0.15
"""The most that a reply's log-probs may differ on average. Rounding alone gives about 1e-5, and 0.03."""


class EngineTrial:
    """Every rank makes the same calls. The engines are rank 0's, as in a run."""

    def __init__(self, config: RunConfig, learner: Learner, dataset: PromptDataset) -> None:
        self._config, self._learner = config, learner
        self._control = ControlGroup()
        # An engine that fails here must be reported, not replaced.
        self._engine_config = config.data_loader.engine.replace(verify_weights=True, max_restarts=0)
        # The pool gives each request to the engine with the least to do, so each engine gets one.
        self._prompts = [dataset[index % len(dataset)].tokens for index in range(self._engine_config.count)]
        self._pool: EnginePool | None = None
        self._replies: list[Completion] = []

    def start(self) -> str:
        config, model = self._config, self._config.model
        if self._control.rank == 0:
            longest_reply = max(config.data_loader.max_tokens, config.eval.max_tokens or 0, REPLY_TOKENS)
            self._pool = self._engine_config.build(
                model.engine_config(),
                model_folder(model.source, weights=False),
                max_length=config.dataset.max_prompt_tokens + longest_reply,
            )
            self._loop = BackgroundLoop("doctor", patience=3600.0)  # Each link has its own, shorter limit.
            self._loop.run(self._pool.start())
        return f"{self._engine_config.count} {self._engine_config.kind} engine(s) started."

    def compare_logprobs(self) -> str:
        self._replies = self._publish_and_sample(version=0)
        gap = self._check_gap(self._replies, "Compare the model's config with its family's, or try float32 on both.")
        return f"The engines' differ from the learner's by {gap:.1e} on average."

    def update_weights(self) -> str:
        before = self._learner_logprobs(self._replies)
        self._learner.forward_backward(self._data(self._replies), "cross_entropy")
        self._learner.optim_step(lr=UPDATE_RATE)
        after = self._learner_logprobs(self._replies)

        replies = self._publish_and_sample(version=1)
        for old, new, was, now in zip(self._replies, replies, before, after, strict=True):
            has_moved = np.abs(now - was).mean() > self._allowed_gap()
            if set(new.versions) != {1} or (has_moved and list(new.logprobs) == list(old.logprobs)):
                raise RunError("An engine took the new weights, and still samples from the old ones.")
        gap = self._check_gap(replies, "They agreed before the update, so an engine uses only part of it.")
        moved = np.abs(np.concatenate(after) - np.concatenate(before)).mean()
        return f"A step moved the log-probs by {moved:.1e}, and the engines follow to {gap:.1e}."

    def close(self) -> None:
        if self._pool is not None:
            self._loop.run(self._pool.close())
            self._loop.close()

    def _publish_and_sample(self, version: int) -> list[Completion]:
        weights = self._learner.weights()
        fields = []
        if self._pool is None:
            for _ in weights.tensors():
                pass  # Gathering sharded weights takes every rank.
        else:
            self._pool.publish(version, weights)
            for reply in self._loop.run(self._sample(self._pool)):
                fields.append((list(reply.tokens), list(reply.logprobs), list(reply.versions)))
        return [Completion(*values) for values in self._control.broadcast(fields)]

    async def _sample(self, pool: EnginePool) -> list[Completion]:
        sampling = Sampling(REPLY_TOKENS)
        requests = [Request(str(index), prompt, (index,), sampling) for index, prompt in enumerate(self._prompts)]
        await pool.resume()
        groups = await asyncio.gather(*map(pool.generate, requests))
        if pool.takes_turns:
            await pool.pause()  # The learner needs the memory.
        return [reply for (reply,) in groups]

    def _data(self, replies: Sequence[Completion]) -> list[Datum]:
        data = []
        for prompt, reply in zip(self._prompts, replies, strict=True):
            tokens = [*prompt, *reply.tokens]
            weights = [0.0] * (len(prompt) - 1) + [1.0] * len(reply.tokens)
            data.append(Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": weights}))
        return data

    def _learner_logprobs(self, replies: Sequence[Completion]) -> list[np.ndarray]:
        found = self._learner.forward(self._data(replies))
        return [logprobs[-len(reply.tokens) :].numpy() for logprobs, reply in zip(found, replies, strict=True)]

    def _check_gap(self, replies: Sequence[Completion], advice: str) -> float:
        """Returns the mean over all engines, and fails if any one is too far off."""
        gaps = []
        for reply, logprobs in zip(replies, self._learner_logprobs(replies), strict=True):
            gaps.append(np.abs(np.asarray(reply.logprobs) - logprobs).mean())
        if not np.max(gaps) <= self._allowed_gap():
            raise RunError(
                f"An engine's log-probs differ from the learner's by {np.max(gaps):.3g} on average, and rounding "
                f"explains {self._allowed_gap():g} at most. {advice}"
            )
        return float(np.mean(gaps))

    def _allowed_gap(self) -> float:
        dtypes = {self._learner.policy.dtype, compute_dtype(self._engine_config.precision)}
        return _FLOAT32_GAP if dtypes == {torch.float32} else _BFLOAT16_GAP

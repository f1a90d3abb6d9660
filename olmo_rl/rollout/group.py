"""From one prompt to its scored episodes. Training and evaluation both sample through this."""

import asyncio
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.engines.protocol import Engine, Request, Sampling
from olmo_rl.envs.environments import Environments
from olmo_rl.envs.session import Opening, Session
from olmo_rl.envs.user_code import CallFailed
from olmo_rl.errors import RunError
from olmo_rl.rewards.tasks import together
from olmo_rl.rollout.recorder import EpisodeRecorder
from olmo_rl.rollout.seeds import environment_seed, turn_seed
from olmo_rl.rollout.stopwatch import Stopwatch
from olmo_rl.types import ENV_REWARD, NO_VERDICT, NON_FINITE_LOGPROB, Completion, Episode, Prompt

_NO_VERIFIER = ("passthrough",)


class Scorer(Protocol):
    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], texts: Sequence[str]
    ) -> tuple[Episode, ...]: ...


@dataclass
class Workers:
    """All that a rollout calls on. Every group of a service shares it."""

    engine: Engine
    scorer: Scorer
    environments: Environments
    chat: ConversationRenderer
    max_length: int
    """The longest sequence that the engines hold."""
    generating: Stopwatch = field(default_factory=Stopwatch)
    scoring: Stopwatch = field(default_factory=Stopwatch)
    results: int = 0
    """Counts answered turns and scored groups: with the engines' tokens, it shows that work goes on."""


class GroupRollout:
    """Samples and scores the episodes of one prompt, from the start or from a `saved` group.

    The first turns go to an engine as one request, which computes the prompt once. After that each episode moves on by
    itself. To save at any moment, pass the engine's partial replies to `note_partials`, and then take `episodes()`.
    """

    def __init__(
        self,
        workers: Workers,
        name: str,
        prompt: Prompt,
        seeds: tuple[int, ...],
        sampling: Sampling,
        *,
        saved: Sequence[Episode] = (),
        urgent: bool = False,
    ) -> None:
        self.name = name
        self.prompt = prompt
        """Once the environments are open, it ends with their opening messages."""
        self._workers = workers
        self._seeds = seeds
        self._sampling = sampling
        self._urgent = urgent
        starts: Sequence[Episode | None] = saved or [None] * len(seeds)
        self._recorders = [EpisodeRecorder(seed, start) for seed, start in zip(seeds, starts, strict=True)]
        self._requests: dict[str, list[EpisodeRecorder]] = {}  # Those that the engine has, by id.
        self._failures: list[CallFailed] = []
        self._chat = workers.chat

    @property
    def needs_tokens(self) -> bool:
        return any(recorder.needs_tokens for recorder in self._recorders)

    async def run(self) -> tuple[Episode, ...]:
        sessions = {}
        for recorder in self._recorders:
            if not recorder.is_over:
                session = self._workers.environments.session(self.prompt, environment_seed(self._seeds))
                if session is not None:
                    sessions[recorder] = session
        if sessions:
            await self._play_all(sessions)
        else:
            await self._draw_first_turns(self._turn_limit(self._sampling.max_tokens))
        with self._workers.scoring.timing():
            episodes = await self._score()
        self._workers.results += 1
        return episodes

    def note_partials(self, partials: Mapping[str, Sequence[Completion]]) -> None:
        for request_id, recorders in self._requests.items():
            for recorder, reply in zip(recorders, partials.get(request_id, ()), strict=False):
                if len(reply.tokens) >= len(recorder.reply.tokens):
                    recorder.reply = reply

    def episodes(self) -> tuple[Episode, ...]:
        """Unscored, and as far as they have come."""
        return tuple(recorder.episode() for recorder in self._recorders)

    async def _play_all(self, sessions: dict[EpisodeRecorder, Session]) -> None:
        try:
            openings = await together(self._open, list(sessions.items()))
            self._take_opening([opening for opening in openings if opening is not None])
            await self._draw_first_turns(self._turn_limit(self._budget()))
            await together(self._play, list(sessions.items()))
        finally:
            await asyncio.gather(*(session.close() for session in sessions.values()))
        self._workers.environments.note_failures(self.prompt, self._failures, len(self._recorders))

    async def _open(self, recorder: EpisodeRecorder, session: Session) -> Opening | None:
        try:
            opening = await session.open()
            if recorder.turns:
                await session.catch_up(recorder.transcript, recorder.env_state)
        except CallFailed as failure:
            self._fail(recorder, failure)
            return None
        return opening

    def _take_opening(self, openings: list[Opening]) -> None:
        """Learns the group's tools, and completes its prompt, unless an earlier run has already sampled from that."""
        if not openings:
            return
        opening = openings[0]
        self._chat = self._chat.with_tools(opening.tools)
        stop_strings = (*self._sampling.stop_strings, *self._chat.tool_format.stop_strings(opening.tools))
        self._sampling = dataclasses.replace(self._sampling, stop_strings=stop_strings)
        if has_begun(self.episodes()):
            return
        if any(other != opening for other in openings):
            raise RunError(
                f"The environment's reset gave the samples of row {self.prompt.id} different messages or tools, so "
                "their rewards cannot be compared. Give reset a parameter `seed`, and draw from random.Random(seed)."
            )
        messages = (*self.prompt.messages, *opening.messages)
        tokens = self._chat.prompt_tokens(messages, f"Row {self.prompt.id}")
        if len(tokens) >= self._workers.max_length:
            raise RunError(
                f"With its tools and opening messages, the prompt of row {self.prompt.id} has {len(tokens):,} tokens, "
                "which leaves no room for a reply. Raise dataset.max_prompt_tokens."
            )
        self.prompt = dataclasses.replace(self.prompt, messages=messages, tokens=tokens)

    async def _draw_first_turns(self, limit: int) -> None:
        starting = [recorder for recorder in self._recorders if recorder.needs_tokens and not recorder.turns]
        if starting:
            await self._draw(self.name, self.prompt.tokens, starting, limit)

    async def _play(self, recorder: EpisodeRecorder, session: Session) -> None:
        workers, budget = self._workers, self._budget()
        while not recorder.is_over:
            if recorder.needs_tokens:
                context = tuple(recorder.context(self.prompt))
                limit = self._turn_limit(recorder.tokens_left(len(context), self.prompt, budget))
                request_id = f"{self.name} sample {self._recorders.index(recorder)} turn {len(recorder.turns)}"
                await self._draw(request_id, context, [recorder], limit)
            text = self._text(recorder.reply.tokens)
            calls = self._chat.tool_format.parse(text, self._chat.tools) if self._chat.tools else []
            try:
                response = await session.respond(text, calls, recorder.transcript)
            except CallFailed as failure:
                self._fail(recorder, failure)
            else:
                recorder.add_response(response, self.prompt, self._chat, workers.environments.settings, budget)
            workers.results += 1
        await session.close()  # Not only with the group: an environment may hold something scarce.

    async def _draw(
        self, request_id: str, context: tuple[int, ...], recorders: list[EpisodeRecorder], limit: int
    ) -> None:
        sampling = self._sampling
        if limit != sampling.max_tokens:
            sampling = dataclasses.replace(sampling, max_tokens=limit)
        seeds = tuple(turn_seed(recorder.seed, len(recorder.turns)) for recorder in recorders)
        partial = tuple(recorder.reply for recorder in recorders)
        if not any(reply.tokens for reply in partial):
            partial = ()
        # One engine serves all of a group's turns, and can then reuse its cache of the earlier ones.
        session = self.name if self._workers.environments.settings.has_turns else None
        request = Request(request_id, context, seeds, sampling, partial, self._urgent, session)
        self._requests[request_id] = recorders
        with self._workers.generating.timing():
            replies = await self._workers.engine.generate(request)
        del self._requests[request_id]  # It stays after an error, since the engines may still have tokens to save.
        for recorder, reply in zip(recorders, replies, strict=True):
            recorder.reply = reply

    async def _score(self) -> tuple[Episode, ...]:
        played = list(self.episodes())
        # Only the last reply is graded: never an example in the prompt, nor what the environment said.
        texts = [self._text(recorder.last_reply) for recorder in self._recorders]
        graded = [index for index, recorder in enumerate(self._recorders) if not recorder.has_failed]
        scores: dict[int, Episode] = {}
        if graded:
            completions = [played[index].completion for index in graded]
            results = await self._workers.scorer.score(self.prompt, completions, [texts[index] for index in graded])
            scores = dict(zip(graded, results, strict=True))

        episodes = []
        for index, episode in enumerate(played):
            if index not in scores:
                episode = dataclasses.replace(episode, text=texts[index], masked=NO_VERDICT)
            elif episode.turns:
                episode = self._with_score(episode, scores[index])
            else:
                episode = scores[index]
            if episode.has_reward and not np.isfinite(episode.completion.logprobs).all():
                episode = dataclasses.replace(episode, masked=NON_FINITE_LOGPROB)
            episodes.append(episode)
        return tuple(episodes)

    def _with_score(self, played: Episode, scored: Episode) -> Episode:
        env_reward = played.parts.get(ENV_REWARD, 0.0)
        return dataclasses.replace(
            scored,
            reward=scored.reward + env_reward,
            correct=env_reward >= 1 if self.prompt.verifiers == _NO_VERIFIER else scored.correct,
            parts={**scored.parts, **played.parts},
            turns=played.turns,
            transcript=played.transcript,
        )

    def _fail(self, recorder: EpisodeRecorder, failure: CallFailed) -> None:
        self._failures.append(failure)
        recorder.fail(self._text(recorder.reply.tokens), str(failure))

    def _budget(self) -> int:
        """An opening may have made the prompt longer than the dataset's limit, for which the engines were sized."""
        return min(self._sampling.max_tokens, self._workers.max_length - len(self.prompt.tokens))

    def _turn_limit(self, tokens_left: int) -> int:
        # A resume with a lower limit may find none left.
        return max(1, min(tokens_left, self._workers.environments.settings.max_turn_tokens or tokens_left))

    def _text(self, tokens: Sequence[int]) -> str:
        return self._workers.chat.renderer.reply_text(tokens, self._sampling.stop_tokens)


def has_begun(episodes: Iterable[Episode]) -> bool:
    """Whether a token was drawn, after which the group's prompt must stay as the model read it."""
    return any(len(episode.completion.tokens) for episode in episodes)

"""The ledger's driver: starts a rollout for each admitted group, and reports back how it ended."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from olmo_rl.engines.protocol import Engine, Request, Sampling
from olmo_rl.envs.protocol import Env
from olmo_rl.errors import RunError
from olmo_rl.rollout.filtering import NothingToLearn, explain_drought, judge, pass_rate
from olmo_rl.rollout.ledger import Ledger, Ticket
from olmo_rl.rollout.seeds import sample_seeds
from olmo_rl.rollout.stopwatch import Stopwatch
from olmo_rl.store.rollouts import SavedLedger, StepRollouts
from olmo_rl.types import Completion, Episode, Group, Prompt


@dataclass(frozen=True)
class Rules:
    """What to sample, and what to keep."""

    sampling: Sampling
    samples: int
    seed: int = 0
    active_sampling: bool = True
    retire_pass_rate: float | None = None
    max_useless_groups: int = 256
    take_turns: bool = False
    """The engine stands still while the learner works."""
    waves: bool = False
    """Groups start together and are settled together, so that nothing depends on timing."""


class Coordinator:
    """Lives on one event loop. Every admitted group is running, finished or discarded until a batch carries it off."""

    def __init__(self, ledger: Ledger, prompts: Sequence[Prompt], env: Env, engine: Engine, rules: Rules) -> None:
        self.ledger = ledger
        self.engine = engine
        self.rules = rules
        self.discarded: dict[str, list[Group]] = defaultdict(list)
        """Filtered and failed groups since the last batch."""
        self.generating = Stopwatch()
        self.scoring = Stopwatch()
        self._prompts = prompts
        self._env = env
        self._finished: dict[int, Group] = {}
        self._running: dict[int, Request] = {}
        self._generated: dict[str, tuple[Completion, ...]] = {}  # By request, from the engine's reply to the score.
        self._unstarted: list[tuple[Ticket, tuple[Completion, ...]]] = []
        self._useless: list[Group] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._admitting = False
        self._paused = False

    async def wait_for_batch(self) -> None:
        """Returns when `take_batch` may be called. Safe to cancel: it takes nothing."""
        self._admitting = True
        self._admit()
        if not self.ledger.ready() and not self.rules.waves:
            await self.resume()
        while not self.ledger.ready() and self._failure is None:
            if not self._running:
                raise NothingToLearn("The task is solved: too few prompts are left unretired.", solved=True)
            self._changed.clear()
            await self._changed.wait()
        if self._failure is not None:
            raise self._failure

    async def take_batch(self) -> StepRollouts:
        if self.rules.take_turns:
            await self.pause()
        if self.rules.waves:
            self._admitting = False  # An evaluation must not share decode steps with the next wave.
        trained = tuple(self._finished.pop(ticket.id) for ticket in self.ledger.take())
        discarded, self.discarded = self.discarded, defaultdict(list)
        return StepRollouts(
            step=self.ledger.version + 1,
            trained=trained,
            filtered=tuple(discarded["filtered"]),
            failed=tuple(discarded["failed"]),
            admitted=self.ledger.admitted,
            pending=tuple(self.ledger.pending),
            temperature=self.rules.sampling.temperature,
            max_staleness=self.ledger.max_staleness,
        )

    async def published(self) -> None:
        self.ledger.publish()
        self._admit()

    async def pause(self) -> None:
        self._paused = True
        self._update_stopwatches()
        await self.engine.pause()

    async def resume(self) -> None:
        self._paused = False
        self._update_stopwatches()
        await self.engine.resume()

    async def halt(self) -> None:
        """Draws no more tokens, so that the next `snapshot` is the last word."""
        self._admitting = False
        if self.rules.waves:
            await self.close()  # The wave would resume the engine.
        with contextlib.suppress(RunError):
            await self.pause()

    async def snapshot(self) -> SavedLedger:
        partials = {} if self.rules.waves else await self._partials()
        unfinished = self._unstarted + [
            (self.ledger.pending[group_id], partials.get(request.id) or request.partial)
            for group_id, request in self._running.items()
        ]
        return SavedLedger(
            state=self.ledger.state(),
            running=tuple(
                self._group(ticket, tuple(Episode(c, "", 0.0) for c in partial or [Completion()] * self.rules.samples))
                for ticket, partial in unfinished
            ),
            finished=tuple(self._finished.values()),
            filtered=tuple(self.discarded["filtered"]),
            failed=tuple(self.discarded["failed"]),
        )

    def restore(self, saved: SavedLedger) -> None:
        self.ledger.load(saved.state)
        self._finished = {group.id: group for group in saved.finished}
        self.discarded.update(filtered=list(saved.filtered), failed=list(saved.failed))
        self._unstarted = [
            (self.ledger.pending[group.id], tuple(episode.completion for episode in group.episodes))
            for group in saved.running
        ]

    async def close(self) -> None:
        self._admitting = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        """The engine as the environment sees it: replies are kept, so a save during scoring loses nothing."""
        is_whole = bool(request.partial) and all(completion.finish for completion in request.partial)
        completions = request.partial if is_whole else await self.engine.generate(request)
        self._generated[request.id] = completions
        self._update_stopwatches()
        return completions

    async def _partials(self) -> dict[str, tuple[Completion, ...]]:
        try:
            partials = await self.engine.partials()
        except RunError:
            partials = {}  # The engines are gone for good; what was finished can still be saved.
        # A reply may be on its way: no longer the engine's, and not yet ours.
        for _ in range(20):
            if all(r.id in partials or r.id in self._generated for r in self._running.values()) or self._failure:
                break
            await asyncio.sleep(0.05)
        return partials | self._generated

    def _admit(self) -> None:
        if not self._admitting or self._failure is not None or (self.rules.waves and self._running):
            return
        starting, self._unstarted = self._unstarted + [(ticket, ()) for ticket in self.ledger.admit()], []
        jobs = [self._prepare(ticket, partial) for ticket, partial in starting]
        for together in [jobs] if self.rules.waves and jobs else [[job] for job in jobs]:
            task = asyncio.create_task(self._roll_out(together))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._update_stopwatches()

    def _prepare(self, ticket: Ticket, partial: tuple[Completion, ...]) -> tuple[Ticket, Prompt, Request]:
        prompt = self._prompts[ticket.prompt_index]
        seeds = sample_seeds(self.rules.seed, ticket.epoch, prompt.id, self.rules.samples)
        request = Request(f"group-{ticket.id}", prompt.tokens, seeds, self.rules.sampling, partial)
        self._running[ticket.id] = request
        return ticket, prompt, request

    async def _roll_out(self, jobs: list[tuple[Ticket, Prompt, Request]]) -> None:
        try:
            if self.rules.waves:
                results = await self._wave(jobs)
            else:
                results = [await self._env.rollout(prompt, request, self) for _, prompt, request in jobs]
            for (ticket, prompt, _), episodes in zip(jobs, results, strict=True):
                self._settle(ticket, Group(ticket.id, ticket.epoch, prompt, episodes))
            self._admit()
        except Exception as error:
            self._failure = self._failure or error
        self._update_stopwatches()
        self._changed.set()

    async def _wave(self, jobs: list[tuple[Ticket, Prompt, Request]]) -> list[tuple[Episode, ...]]:
        """Rounding depends on which sequences share a decode step, so all queue up before any starts."""
        await self.pause()
        tasks = [asyncio.create_task(self._env.rollout(prompt, request, self)) for _, prompt, request in jobs]
        try:
            while len(await self.engine.partials()) < len(tasks) and not any(task.done() for task in tasks):
                await asyncio.sleep(0)
            await self.resume()
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _settle(self, ticket: Ticket, group: Group) -> None:
        self._generated.pop(self._running.pop(ticket.id).id, None)
        if self.rules.retire_pass_rate is not None and pass_rate(group) >= self.rules.retire_pass_rate:
            self.ledger.cursor.retired.add(ticket.prompt_index)
        outcome = judge(group, self.rules.active_sampling)
        if outcome == "finished":
            self._finished[group.id] = group
            self.ledger.finish(group.id)
            self._useless.clear()
            return
        self.discarded[outcome].append(group)
        self.ledger.discard(group.id)
        self._useless.append(group)
        if len(self._useless) == self.rules.max_useless_groups:
            self._failure = self._failure or explain_drought(self._useless)

    def _update_stopwatches(self) -> None:
        self.generating.set(len(self._running) > len(self._generated) and not self._paused)
        self.scoring.set(bool(self._generated))

    def _group(self, ticket: Ticket, episodes: tuple[Episode, ...]) -> Group:
        return Group(ticket.id, ticket.epoch, self._prompts[ticket.prompt_index], episodes)

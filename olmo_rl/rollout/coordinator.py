"""The ledger's driver: starts a rollout for each admitted group, and reports back how it ended."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl.engines.protocol import Sampling
from olmo_rl.errors import RunError
from olmo_rl.rollout.filtering import NothingToLearn, classify_group, explain_useless_groups, has_signal, pass_rate
from olmo_rl.rollout.group import GroupRollout, Workers, has_begun
from olmo_rl.rollout.ledger import Ledger, Ticket
from olmo_rl.rollout.seeds import sample_seeds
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
    compare_parts: bool = False
    """A group whose rewards are equal is kept if their parts differ."""


class Coordinator:
    """Lives on one event loop. Until a batch carries it off, every admitted group is in exactly one of four places:

    `_waiting` (restored, and not yet started), `_running`, `_finished`, or `discarded`.
    """

    def __init__(self, ledger: Ledger, prompts: Sequence[Prompt], workers: Workers, rules: Rules) -> None:
        self.ledger = ledger
        self.rules = rules
        self.discarded: dict[str, list[Group]] = {"filtered": [], "failed": []}
        """Since the last batch."""
        self._prompts = prompts
        self._workers = workers
        self._waiting: list[Group] = []
        self._running: dict[int, GroupRollout] = {}
        self._finished: dict[int, Group] = {}
        self._wave: list[Group] = []  # The running groups as they were when their wave began.
        self._useless: list[Group] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._admitting = False

    async def wait_for_batch(self) -> None:
        """Returns when `take_batch` may be called. Safe to cancel: it takes nothing."""
        self._admitting = True
        self._admit()
        # An engine that takes turns runs only while a batch is wanted. A wave resumes it by itself.
        if not self.rules.waves and not (self.rules.take_turns and self.ledger.ready()):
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
        discarded, self.discarded = self.discarded, {"filtered": [], "failed": []}
        return StepRollouts(
            step=self.ledger.version + 1,
            trained=trained,
            filtered=tuple(discarded["filtered"]),
            failed=tuple(discarded["failed"]),
            admitted=self.ledger.admitted,
            pending=tuple(self.ledger.pending),
            temperature=self.rules.sampling.temperature,
            max_staleness=self.ledger.max_staleness,
            max_tokens=self.rules.sampling.max_tokens,
        )

    async def published(self) -> None:
        """The engines have the weights that the last batch led to."""
        self.ledger.publish()
        self._admit()

    async def pause(self) -> None:
        self._workers.generating.set_paused(True)
        await self._workers.engine.pause()

    async def resume(self) -> None:
        self._workers.generating.set_paused(False)
        await self._workers.engine.resume()

    async def halt(self) -> None:
        """Draws no more tokens, so that the next `snapshot` is the last word. `wait_for_batch` goes on from there."""
        self._admitting = False
        if self.rules.waves:
            # The wave would resume the engine. It starts again whole, which gives the same tokens.
            await self.close()
            self._waiting += self._wave
            self._wave, self._running = [], {}
        with contextlib.suppress(RunError):
            await self.pause()

    async def snapshot(self) -> SavedLedger:
        if self.rules.waves:
            running = self._wave
        else:
            partials: dict[str, tuple[Completion, ...]] = {}
            with contextlib.suppress(RunError):  # If the engines are gone for good, the rest can still be saved.
                partials = await self._workers.engine.partials()
            # Nothing below waits, so no group changes its place while it is read.
            running = []
            for group_id, rollout in self._running.items():
                rollout.note_partials(partials)
                running.append(self._group(group_id, rollout, rollout.episodes()))
        return SavedLedger(
            state=self.ledger.state(),
            running=(*self._waiting, *running),
            finished=tuple(self._finished.values()),
            filtered=tuple(self.discarded["filtered"]),
            failed=tuple(self.discarded["failed"]),
        )

    def restore(self, saved: SavedLedger, *, same_rewards: bool = True) -> int:
        """Goes on from a snapshot. Returns how many finished groups must be scored again, as their rewards are old."""
        prompt_indices = {group_id: index for group_id, _, index, _ in saved.state["pending"]}
        self._waiting = list(saved.running)
        for group in saved.finished:
            if same_rewards and _has_same_truth(group.prompt, self._prompts[prompt_indices[group.id]]):
                self._finished[group.id] = group
            else:
                self._waiting.append(group)
        self.ledger.load(saved.state | {"finished": list(self._finished)})
        self.discarded = {"filtered": list(saved.filtered), "failed": list(saved.failed)}
        return len(saved.finished) - len(self._finished)

    async def close(self) -> None:
        self._admitting = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self) -> None:
        if not self._admitting or self._failure is not None or self._wave:
            return
        starting = [self._start(self.ledger.pending[group.id], group) for group in self._waiting]
        starting += [self._start(ticket) for ticket in self.ledger.admit()]
        self._failure = self.ledger.cursor.failure
        self._waiting = []
        if not self.rules.waves:
            for group_id in starting:
                self._spawn(self._roll_out(group_id))
        elif starting:
            self._wave = [self._group(id, self._running[id], self._running[id].episodes()) for id in starting]
            self._spawn(self._roll_out_wave(starting))

    def _start(self, ticket: Ticket, saved: Group | None = None) -> int:
        prompt = self._prompts[ticket.prompt_index]
        episodes = saved.episodes if saved is not None else ()
        if saved is not None and has_begun(episodes):
            prompt = dataclasses.replace(prompt, tokens=saved.prompt.tokens, messages=saved.prompt.messages)
        seeds = sample_seeds(self.rules.seed, ticket.epoch, prompt.id, self.rules.samples)
        self._running[ticket.id] = GroupRollout(
            self._workers, f"group-{ticket.id}", prompt, seeds, self.rules.sampling, saved=episodes
        )
        return ticket.id

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self._failure = self._failure or task.exception()
        self._changed.set()

    async def _roll_out(self, group_id: int) -> None:
        self._settle(group_id, await self._running[group_id].run())
        self._admit()

    async def _roll_out_wave(self, group_ids: list[int]) -> None:
        """Rounding depends on which sequences share a decode step, so all queue up before any starts."""
        await self.pause()
        rollouts = [self._running[group_id] for group_id in group_ids]
        tasks = {rollout.name: asyncio.create_task(rollout.run()) for rollout in rollouts}
        try:
            queuing = {rollout.name for rollout in rollouts if rollout.needs_tokens}
            while queuing:
                await asyncio.sleep(0)
                queued = await self._workers.engine.partials()
                queuing = {name for name in queuing if name not in queued and not tasks[name].done()}
            await self.resume()
            results = await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        for group_id, episodes in zip(group_ids, results, strict=True):
            self._settle(group_id, episodes)
        self._wave = []
        self._admit()

    def _settle(self, group_id: int, episodes: tuple[Episode, ...]) -> None:
        group = self._group(group_id, self._running.pop(group_id), episodes)
        cursor, prompt_index = self.ledger.cursor, self.ledger.pending[group_id].prompt_index
        if self.rules.retire_pass_rate is not None and pass_rate(group) >= self.rules.retire_pass_rate:
            cursor.retired.add(prompt_index)
        cursor.note(prompt_index, group, self.ledger.version, has_signal(group, self.rules.compare_parts))
        outcome = classify_group(group, self.rules.active_sampling, self.rules.compare_parts)
        if outcome == "finished":
            self._finished[group_id] = group
            self.ledger.finish(group_id)
            self._useless.clear()
            return
        self.discarded[outcome].append(group)
        self.ledger.discard(group_id)
        self._useless.append(group)
        if len(self._useless) == self.rules.max_useless_groups:
            self._failure = self._failure or explain_useless_groups(self._useless)

    def _group(self, group_id: int, rollout: GroupRollout, episodes: tuple[Episode, ...]) -> Group:
        return Group(group_id, self.ledger.pending[group_id].epoch, rollout.prompt, episodes)


def _has_same_truth(saved: Prompt, current: Prompt) -> bool:
    return (saved.ground_truth, saved.columns) == (current.ground_truth, current.columns)

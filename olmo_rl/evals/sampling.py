"""Sampling and scoring a benchmark, so that an interruption loses no token."""

import asyncio
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olmo_rl.errors import RunError
from olmo_rl.evals.folder import EvalFolder, UnfinishedProblem
from olmo_rl.evals.plan import EvalPlan
from olmo_rl.evals.summary import describe_sample, summarize
from olmo_rl.rewards.answers import opens_thinking
from olmo_rl.rollout.group import GroupRollout, Workers, has_begun
from olmo_rl.rollout.seeds import sample_seeds
from olmo_rl.types import Episode, Prompt

SAVE_EVERY = 60.0
"""Seconds between saves of the unfinished tokens, which bounds what a kill without warning loses."""
MAX_SEQUENCES = 8192
"""The most samples that wait in the engines at once."""
_EPOCH = -1  # No epoch of training has these seeds.

OnProgress = Callable[[int, int], None]
"""Is told how many problems are done, and how many there are."""


async def evaluate(
    workers: Workers, plan: EvalPlan, out: Path, on_progress: OnProgress = lambda done, total: None
) -> dict[str, Any]:
    """Samples every problem, ahead of the engines' other requests, and returns the summary that it stores in `out`.

    It goes on from what `out` holds. When cancelled, it saves the tokens so far: all, if the engines are paused.
    """
    summary = EvalFolder(out).summary(plan.settings)
    if summary is None:
        summary = await _Evaluation(workers, plan, EvalFolder(out), on_progress).run()
    return summary


class _Evaluation:
    def __init__(self, workers: Workers, plan: EvalPlan, folder: EvalFolder, on_progress: OnProgress) -> None:
        self._workers = workers
        self._plan = plan
        self._folder = folder
        self._on_progress = on_progress
        self._settings = plan.settings
        self._done, self._unfinished = folder.resume(self._settings)
        self._waiting = (prompt for prompt in plan.prompts if prompt.id not in self._done)
        self._running: dict[str, GroupRollout] = {}

    async def run(self) -> dict[str, Any]:
        plan = self._plan
        self._on_progress(len(self._done), len(plan.prompts))
        at_once = min(len(plan.prompts), max(1, MAX_SEQUENCES // plan.samples))
        tasks = {asyncio.create_task(self._work()) for _ in range(at_once)}
        try:
            running = tasks
            while running:
                ended, running = await asyncio.wait(running, timeout=SAVE_EVERY, return_when=asyncio.FIRST_EXCEPTION)
                for task in ended:
                    task.result()
                if running:
                    await self._save()
        except BaseException:
            try:
                await self._save()  # First, because cancelling a request discards its tokens.
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            raise
        problems = {prompt.id: self._done[prompt.id] for prompt in plan.prompts}
        summary = summarize(problems) | {"skipped_problems": plan.skipped, "settings": self._settings}
        return self._folder.finish(problems, summary)

    async def _work(self) -> None:
        for prompt in self._waiting:
            rollout = self._running[prompt.id] = self._rollout(prompt)
            episodes = await rollout.run()
            del self._running[prompt.id]
            self._check_versions(episodes)
            opened = opens_thinking(rollout.prompt.tokens, self._workers.chat.renderer.tokenizer)
            samples = [describe_sample(rollout.prompt, index, each, opened) for index, each in enumerate(episodes)]
            self._folder.append(samples)
            self._done[prompt.id] = samples
            self._on_progress(len(self._done), len(self._plan.prompts))

    def _rollout(self, prompt: Prompt) -> GroupRollout:
        saved = self._unfinished.pop(prompt.id, UnfinishedProblem(()))
        as_read: dict[str, Any] = dict(saved.prompt)
        return GroupRollout(
            self._workers,
            f"eval {self._folder.path} {prompt.id}",
            dataclasses.replace(prompt, **as_read),
            sample_seeds(self._plan.seed, _EPOCH, prompt.id, self._plan.samples),
            self._plan.sampling,
            saved=saved.episodes,
            urgent=True,
        )

    def _check_versions(self, episodes: tuple[Episode, ...]) -> None:
        drawn_by = {version for episode in episodes for version in episode.completion.versions}
        if self._plan.version is not None and drawn_by - {self._plan.version}:
            raise RunError(
                f"The evaluation of version {self._plan.version} got tokens of the versions {sorted(drawn_by)}."
            )

    async def _save(self) -> None:
        partials = await self._workers.engine.partials()
        problems = dict(self._unfinished)
        for problem, rollout in self._running.items():
            rollout.note_partials(partials)
            episodes = rollout.episodes()
            as_read: dict[str, tuple[Any, ...]] = {}
            if self._workers.environments.settings.has_turns and has_begun(episodes):
                as_read = {"tokens": rollout.prompt.tokens, "messages": rollout.prompt.messages}
            problems[problem] = UnfinishedProblem(episodes, as_read)
        self._folder.save_unfinished(self._settings, problems)

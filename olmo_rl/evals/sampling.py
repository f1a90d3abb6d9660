"""Sampling and scoring a benchmark, so that an interruption loses no token."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from olmo_rl.engines.protocol import Engine, Request, Sampling
from olmo_rl.envs.protocol import Env
from olmo_rl.errors import RunError
from olmo_rl.evals.folder import EvalFolder, Partials
from olmo_rl.evals.summary import describe_sample, summarize
from olmo_rl.rollout.seeds import sample_seeds
from olmo_rl.types import Completion, Prompt

SAVE_EVERY = 60.0
"""Seconds between saves of the unfinished tokens, which bounds what a kill without warning loses."""
MAX_SEQUENCES = 8192
"""The most samples that wait in the engines at once."""
_EPOCH = -1  # no epoch of training has these seeds


class _Recorder:
    """Keeps completions until they are scored and stored, and hands back those that an earlier attempt finished."""

    def __init__(self, engine: Engine, partials: Partials, prefix: str) -> None:
        self._engine = engine
        self._prefix = prefix
        self.partials = partials

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        if request.partial and all(completion.finish for completion in request.partial):
            return request.partial
        completions = self.partials[request.id.removeprefix(self._prefix)] = await self._engine.generate(request)
        return completions

    async def snapshot(self) -> Partials:
        for name, group in (await self._engine.partials()).items():
            known = self.partials.get(problem := name.removeprefix(self._prefix), ())
            if name.startswith(self._prefix) and not (known and all(completion.finish for completion in known)):
                self.partials[problem] = group
        return self.partials


def evaluation_settings(
    prompts: Sequence[Prompt], *, sampling: Sampling, samples: int, seed: int, version: int | None, model: str = ""
) -> dict[str, Any]:
    """All that decides an evaluation's samples, as its folder stores it."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(json.dumps([prompt.id, prompt.tokens, prompt.ground_truth, prompt.verifiers]).encode())
    settings = {
        "model": model,
        "version": version,
        "prompts": digest.hexdigest()[:16],
        "samples": samples,
        "seed": seed,
    }
    return json.loads(json.dumps(settings | dataclasses.asdict(sampling)))


async def evaluate(
    prompts: Sequence[Prompt],
    env: Env,
    engine: Engine,
    *,
    sampling: Sampling,
    samples: int,
    seed: int,
    out: Path,
    version: int | None,
    model: str = "",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Samples every prompt, ahead of the engine's other requests, and returns the summary that it stores in `out`.

    It goes on from what `out` holds. When cancelled, it saves the tokens so far: all of them, if the engine was paused.
    Every token must be drawn by the weights of `version`, unless that is None. `model` names the weights in `out`.
    """
    folder, skipped, prompts = EvalFolder(out), getattr(prompts, "skipped", 0), list(prompts)
    settings = evaluation_settings(prompts, sampling=sampling, samples=samples, seed=seed, version=version, model=model)
    if (summary := folder.summary(settings)) is not None:
        return summary
    done, partials = folder.resume(settings)
    prefix = f"eval {out} "
    recorder = _Recorder(engine, partials, prefix)
    waiting = (prompt for prompt in prompts if prompt.id not in done)
    on_progress(len(done), len(prompts))

    async def work() -> None:
        for prompt in waiting:
            seeds = sample_seeds(seed, _EPOCH, prompt.id, samples)
            request = Request(prefix + prompt.id, prompt.tokens, seeds, sampling, partials.get(prompt.id, ()), True)
            episodes = await env.rollout(prompt, request, recorder)
            drawn_by = {at for episode in episodes for at in episode.completion.versions}
            if version is not None and drawn_by - {version}:
                del partials[prompt.id]
                raise RunError(f"The evaluation of version {version} got tokens of the versions {sorted(drawn_by)}.")
            problem = [describe_sample(prompt, index, episode) for index, episode in enumerate(episodes)]
            folder.append(problem)
            done[prompt.id] = problem
            partials.pop(prompt.id, None)
            on_progress(len(done), len(prompts))

    tasks = {asyncio.create_task(work()) for _ in range(min(len(prompts), max(1, MAX_SEQUENCES // samples)))}
    try:
        running = tasks
        while running:
            ended, running = await asyncio.wait(running, timeout=SAVE_EVERY, return_when=asyncio.FIRST_EXCEPTION)
            for task in ended:
                task.result()
            if running:
                folder.save_partials(settings, await recorder.snapshot())
    except BaseException:
        try:
            await recorder.snapshot()  # first, because cancelling a request discards its tokens
        finally:
            for task in tasks:
                task.cancel()
            folder.save_partials(settings, partials)
            await asyncio.gather(*tasks, return_exceptions=True)
        raise
    problems = {prompt.id: done[prompt.id] for prompt in prompts}
    return folder.finish(problems, summarize(problems) | {"skipped_problems": skipped, "settings": settings})

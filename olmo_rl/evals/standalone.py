"""An evaluation outside training: it has its own engines and scorer, and saves its tokens when signalled."""

import asyncio
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.engines.config import EngineConfig
from olmo_rl.envs.single_turn import SingleTurnEnv
from olmo_rl.evals.sampling import evaluate
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.store.files import lock_folder


def evaluate_model(
    fetch: Callable[[Path], Path],
    prompts: PromptDataset,
    engine: EngineConfig,
    rewards: RewardConfig,
    *,
    out: Path,
    **plan: Any,
) -> dict[str, Any]:
    """`fetch` returns the model's folder, given a scratch folder. `plan` is the rest of `evaluate`'s arguments."""
    lock = lock_folder(out, "evaluation", "--out")
    try:
        with tempfile.TemporaryDirectory(prefix="olmo-rl-eval-") as scratch:
            scorer = rewards.build(plan["sampling"].max_tokens)
            return asyncio.run(_run(lambda: fetch(Path(scratch)), prompts, engine, scorer, plan | {"out": out}))
    finally:
        lock.release()


async def _run(
    fetch: Callable[[], Path], prompts: PromptDataset, config: EngineConfig, scorer: Scorer, plan: dict[str, Any]
) -> dict[str, Any]:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(scorer.close)
        await scorer.start()
        folder = await asyncio.to_thread(fetch)
        longest = max(len(prompt.tokens) for prompt in prompts) + plan["sampling"].max_tokens
        engine = config.build(load_hf_config(str(folder)), folder, max_length=longest)
        stack.push_async_callback(engine.close)
        await engine.start()
        await asyncio.to_thread(engine.publish, 0, FolderWeights(folder))

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, signals.put_nowait, number)
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        bar = stack.enter_context(Progress(*columns, console=console, transient=True, disable=not console.is_terminal))
        line = bar.add_task("problems")

        def show(done: int, total: int) -> None:
            bar.update(line, completed=done, total=total)
            if not console.is_terminal and done % max(1, total // 10) == 0:
                print(f"{done} of {total} problems", file=sys.stderr)

        env = SingleTurnEnv(prompts.tokenizer, scorer)
        evaluation = asyncio.create_task(evaluate(prompts, env, engine, on_progress=show, **plan))
        signalled = asyncio.create_task(signals.get())
        stack.callback(signalled.cancel)
        while not (evaluation.done() or signalled.done()):
            await asyncio.wait([evaluation, signalled], timeout=1, return_when=asyncio.FIRST_COMPLETED)
            if engine.needs_weights:  # it was restarted
                await asyncio.to_thread(engine.publish, 0, FolderWeights(folder))
        if not evaluation.done():
            await engine.pause()
            evaluation.cancel()
            await asyncio.wait([evaluation])
        if not evaluation.cancelled():
            return evaluation.result()
    print(f"Interrupted. Every token is saved in {plan['out']}; run the same command to go on.", file=sys.stderr)
    raise SystemExit(128 + signalled.result())

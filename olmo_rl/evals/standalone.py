"""Evaluations outside training: on a `RolloutService` of their own, which saves its tokens when signalled."""

import contextlib
import functools
import logging
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.evals.plan import EvalPlan
from olmo_rl.evals.sampling import OnProgress, evaluate
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.notices import NOTICE
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.rollout.service import RolloutService
from olmo_rl.store.files import lock_folder

log = logging.getLogger(__name__)


def evaluate_model(
    fetch: Callable[[Path], Path], config: RolloutConfig, dataset: PromptDataset, plans: Mapping[Path, EvalPlan]
) -> None:
    """Finishes each plan in its folder. `fetch` returns the model's folder, given a scratch folder.

    `dataset` is any one of the sets, which all have one template.
    """
    with contextlib.ExitStack() as stack:
        for out in plans:
            stack.callback(lock_folder(out, "evaluation", "--out").release)
        folder = fetch(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="olmo-rl-eval-"))))
        weights = FolderWeights(folder)
        signals = stack.enter_context(_noting_signals())

        def on_wait(needs_weights: bool) -> None:
            if signals:
                folders = ", ".join(map(str, plans))
                log.log(NOTICE, f"Interrupted. Every token is saved in {folders}; run the same command to go on.")
                raise SystemExit(128 + signals[0])
            if needs_weights:
                service.publish(weights)

        max_length = max(_longest_sequence(plan, config, dataset) for plan in plans.values())
        model = ModelConfig(str(folder))
        service = RolloutService(config, dataset, model, steps=0, max_length=max_length, learners=0, on_wait=on_wait)
        service.engines.hurry_when(lambda: bool(signals))
        stack.enter_context(service)
        service.publish(weights)
        for out, plan in plans.items():
            with _showing_progress() as show:
                service.borrow(functools.partial(evaluate, plan=plan, out=out, on_progress=show))


def _longest_sequence(plan: EvalPlan, config: RolloutConfig, dataset: PromptDataset) -> int:
    if config.has_turns:  # What an environment adds to a prompt is not known yet.
        return dataset.max_prompt_tokens + plan.sampling.max_tokens
    return max(len(prompt.tokens) for prompt in plan.prompts) + plan.sampling.max_tokens


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    earlier: dict[int, Any] = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            earlier[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for restored, handler in earlier.items():
            signal.signal(restored, handler)


@contextlib.contextmanager
def _showing_progress() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        line = bar.add_task("problems")

        def show(done: int, total: int) -> None:
            bar.update(line, completed=done, total=total)
            if not console.is_terminal and done % max(1, total // 10) == 0:
                print(f"{done} of {total} problems", file=sys.stderr)

        yield show

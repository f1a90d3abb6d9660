"""Our whole loop on one of the benchmark's tasks. Prints JSON."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch
import workloads
from olmo_core.train import Duration
from olmo_core.train.callbacks import Callback, CheckpointerCallback

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.evals.config import EvalConfig
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.recipes.laptop import quickstart
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.run.config import RunConfig
from olmo_rl.run.start import start_run


@dataclass
class Stopwatch(Callback):
    """Wall time from the start of one step to the start of the next, so that nothing between them is left out."""

    target: float = 1.0
    marks: list[float] = field(default_factory=list)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    reached: int | None = None

    priority = -100  # Last, after the evaluation.

    def pre_train(self) -> None:
        self.marks.append(time.perf_counter())

    def post_step(self) -> None:
        self.marks.append(time.perf_counter())

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.metrics.setdefault(step, {}).update(metrics)
        if self.reached is None and step and metrics.get("eval/avg_at_k", -1) >= self.target:
            self.reached = step
            self.trainer.cancel_run("the target is reached")


def configure(args: argparse.Namespace, folder: Path) -> RunConfig:
    """The target is reached with the quickstart as it is. The other tasks do the peer's work: on-policy, unfiltered."""
    config, task = quickstart(), workloads.TASKS[args.task]
    config.model.name, config.data_loader.seed = args.model, args.seed
    config.train_module.precision = config.data_loader.engine.precision = args.precision
    config.trainer.save_folder = str(folder / "run")
    config.trainer.max_duration = Duration.steps(workloads.total_steps(args))
    config.trainer.callbacks = {"checkpointer": CheckpointerCallback(enabled=False)}
    if args.divide_cores:
        config.threads = config.data_loader.engine.threads = max(1, torch.get_num_threads() // 2)
        config.data_loader.engine.take_turns = False
    if args.task == "target":
        config.eval.every, config.eval.samples = args.eval_every, 1
        return config
    config.eval = EvalConfig()
    config.data_loader = config.data_loader.replace(
        prompts_per_step=task.prompts,
        samples_per_prompt=workloads.SAMPLES,
        max_tokens=task.max_tokens,
        temperature=1.0,
        top_p=1.0,
        active_sampling=False,
        max_staleness=args.max_staleness,
    )
    if args.task == "few-shot":
        rows = workloads.few_shot(args.gsm8k, load_tokenizer(args.model))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config.dataset = PromptDatasetConfig([str(folder / "rows.jsonl")], verifier="noise")
        config.data_loader.rewards = RewardConfig(verifiers={"noise": f"{workloads.__file__}:noise"})
    return config


def main() -> None:
    parser = workloads.driver_parser(__doc__)
    parser.add_argument("--max-staleness", type=int, default=0, help="for the tasks other than the target")
    parser.add_argument("--divide-cores", action="store_true", help="overlap engine and learner, on half each")
    args = parser.parse_args()
    watch = Stopwatch(args.target)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if args.task == "few-shot":
            stack.enter_context(mock.patch("olmo_rl.chat.renderer.PromptRenderer.stop_tokens", lambda *_: ()))
        start_run(configure(args, Path(folder)), {"stopwatch": watch})

    last = watch.reached or len(watch.marks) - 1
    if not watch.reached and last < workloads.total_steps(args):
        sys.exit(f"The run stopped early, after step {last}.")
    steps = [watch.metrics[step] for step in range(1 if args.task == "target" else 2, last + 1)]
    seconds = watch.marks[last] - watch.marks[last - len(steps)] - sum(s.get("time/evaluation", 0) for s in steps)
    result = {"seconds": seconds, "steps": len(steps), "mean_tokens": fmean(s["val/sequence_lengths"] for s in steps)}
    result["seconds_with_warm_up"] = watch.marks[last] - watch.marks[0]
    if args.task == "target":
        accuracies = [step["eval/avg_at_k"] for step in steps if "eval/avg_at_k" in step]
        result |= {"reached": watch.reached is not None, "accuracies": accuracies}
    parts = ("trainer_waiting_for_data", "generation", "reward", "training", "weight_sync")
    print(json.dumps(result | {"parts": {name: sum(step[f"time/{name}"] for step in steps) for name in parts}}))


if __name__ == "__main__":
    main()

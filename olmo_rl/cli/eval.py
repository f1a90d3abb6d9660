"""Evaluate models on benchmarks, with intervals, or compare two evaluations."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from olmo_rl.cli import eval_words
from olmo_rl.cli.data import SOURCE_HELP, add_source_arguments
from olmo_rl.errors import RunError, UsageError
from olmo_rl.run.logs import printable

EXAMPLE = """olmo-rl eval runs/my-run --data aime2025 --samples 32 --max-tokens 8192 --out evals/after
  olmo-rl eval evals/after --compare evals/before
  olmo-rl eval runs/my-run/step100 runs/my-run/step200 --data aime2025 --data math500
  olmo-rl eval Qwen/Qwen3-4B --data aime2025 --chat-template chatml_boxed --engine.kind=vllm"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a hub model, a model folder, a run or a step{N} folder, or several; or a finished evaluation",
    )
    add("--data", action="append", default=[], metavar="DATA", help=f"{SOURCE_HELP}; repeat it for several")
    add("--samples", type=int, default=1, metavar="K", help="completions for each problem (default: 1)")
    add("--max-tokens", type=int, metavar="N", help="the longest completion (default: the run's, or 1024)")
    add("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    add("--top-p", type=float, default=1.0, help="(default: 1)")
    add("--seed", type=int, default=0, help="of the samples (default: 0)")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a completion; repeat it for several")
    add("--out", type=Path, metavar="FOLDER", help="run again to resume it (default: a folder under evals/)")
    add("--compare", type=Path, metavar="OTHER", help="a finished evaluation of the same problems")
    add("--count", type=int, metavar="N", help="only this many problems, the same random ones each time")
    add("--chat-template", metavar="NAME", help="a built-in one or a file (default: the run's, or the tokenizer's)")
    add("--template-variable", action="append", default=[], metavar="NAME=VALUE", help="as enable_thinking=false")
    add("--system-prompt", metavar="TEXT", help="replaces the rows' own (default: the run's)")
    add("--max-prompt-tokens", type=int, default=4096, metavar="N", help="longer ones are skipped (default: 4096)")
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from olmo_rl.data.sources import check_source
    from olmo_rl.evals.folder import EvalFolder

    if args.compare:
        EvalFolder(args.compare).finished_samples()
    if not args.data and EvalFolder(Path(args.models[0])).summary() is not None:
        if idle := [*_sampling_flags(args), *args.overrides]:
            raise UsageError(f"{args.models[0]} is a finished evaluation, so {idle[0]} changes nothing.")
        evaluations = [(name, "", Path(name)) for name in args.models]
    else:
        for data in args.data:
            check_source(data)  # Ahead of the slow imports.
        from olmo_rl.cli.eval_plans import evaluate_all

        evaluations = [(result.model, result.data, result.out) for result in evaluate_all(args)]

    if len(evaluations) == 1:
        out = evaluations[0][2]
        summaries = [_summary(out, args.compare)]
        print(json.dumps(summaries[0], indent=2))
        lines = [*eval_words.describe(summaries[0]), f"Every sample is in {out / 'samples.jsonl'}."]
    else:
        summaries = _summaries_by_set(evaluations, args.compare)
        print(json.dumps({"evaluations": summaries}, indent=2))
        lines = eval_words.table(summaries)
    print(printable("\n".join(lines)), file=sys.stderr)
    if any(each.get("unscored_samples") == each["problems"] * each["samples"] for each in summaries):
        raise RunError("No sample could be scored. Mend the verifier or the environment, and choose another --out.")
    return 0


def _sampling_flags(args: argparse.Namespace) -> list[str]:
    """The options that are not at their defaults, but for --compare."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args(["--", *args.models]))
    changed = [name for name, default in defaults.items() if name != "compare" and getattr(args, name) != default]
    return [f"--{name.replace('_', '-')}" for name in changed]


def _summaries_by_set(evaluations: list[tuple[str, str, Path]], baseline: Path | None) -> list[dict[str, Any]]:
    """Each is compared with the baseline, or else with the first model on its set."""
    by_set: dict[str, list[tuple[str, Path]]] = {}
    for model, data, out in evaluations:
        by_set.setdefault(data, []).append((model, out))
    summaries = []
    for data, models in by_set.items():
        other = baseline
        for model, out in models:
            summaries.append({"model": model, "data": data, "folder": str(out)} | _summary(out, other))
            other = other or out
    return summaries


def _summary(out: Path, other: Path | None) -> dict[str, Any]:
    from olmo_rl.evals.folder import EvalFolder
    from olmo_rl.evals.summary import compare

    summary = EvalFolder(out).summary()
    if summary is None:
        raise UsageError(f"Give --data to evaluate a model. Without it, {out} must be a finished evaluation.")
    if other is not None:
        summary["comparison"] = compare(out, other)
    return summary

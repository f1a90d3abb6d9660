"""Evaluate a model on a benchmark, with intervals, or compare two evaluations."""

import argparse
import json
import sys
import zlib
from pathlib import Path
from typing import Any

from olmo_rl.cli.data import SOURCE_HELP, add_source_arguments, defined_verifiers, source_options
from olmo_rl.errors import UsageError

EXAMPLE = """olmo-rl eval runs/my-run --data aime2025 --samples 32 --max-tokens 8192 --out evals/after
  olmo-rl eval evals/after --compare evals/before
  olmo-rl eval Qwen/Qwen3-4B --data aime2025 --chat-template chatml_boxed --engine.kind=vllm"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub model, a model folder, a run, a step{N} folder, or a finished evaluation")
    add("--data", metavar="DATA", help=SOURCE_HELP)
    add("--samples", type=int, default=1, metavar="K", help="completions for each problem (default: 1)")
    add("--max-tokens", type=int, default=1024, metavar="N", help="the longest completion (default: 1024)")
    add("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    add("--top-p", type=float, default=1.0, help="(default: 1)")
    add("--seed", type=int, default=0, help="of the samples (default: 0)")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a completion; repeat it for several")
    add("--out", type=Path, metavar="FOLDER", help="run again to resume it (default: a folder under evals/)")
    add("--compare", type=Path, metavar="OTHER", help="a finished evaluation of the same problems")
    add("--count", type=int, metavar="N", help="only this many problems, the same random ones each time")
    add("--chat-template", metavar="NAME", help="a built-in one or a file (default: the run's, or the tokenizer's)")
    add("--system-prompt", metavar="TEXT", help="replaces the rows' own (default: the run's)")
    add("--max-prompt-tokens", type=int, default=4096, metavar="N", help="longer ones are skipped (default: 4096)")
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from olmo_rl.evals.folder import EvalFolder
    from olmo_rl.evals.summary import compare

    if args.compare:
        EvalFolder(args.compare).finished_samples()
    if args.data is None:
        out = Path(args.model)
        if args.overrides or (summary := EvalFolder(out).summary()) is None:
            raise UsageError(f"Give --data to evaluate a model. Without it, {out} must be a finished evaluation.")
    else:
        out, summary = _evaluate(args)
    if args.compare:
        summary |= {"comparison": compare(out, args.compare)}
    print(json.dumps(summary, indent=2))
    print(*_in_words(summary), f"Every sample is in {out / 'samples.jsonl'}.", sep="\n", file=sys.stderr)
    return 0


def _evaluate(args: argparse.Namespace) -> tuple[Path, dict[str, Any]]:
    from olmo_rl.data.sources import check_source, source_label

    check_source(args.data)
    defined = defined_verifiers(args)

    from olmo_rl.data.config import PromptDatasetConfig, SourceConfig
    from olmo_rl.engines.config import EngineConfig
    from olmo_rl.engines.protocol import Sampling
    from olmo_rl.evals.config import EvalConfig
    from olmo_rl.evals.folder import EvalFolder
    from olmo_rl.evals.sampling import evaluation_settings
    from olmo_rl.evals.standalone import evaluate_model
    from olmo_rl.evals.summary import check_same_problems
    from olmo_rl.nn.hub import load_hf_config, load_tokenizer, stop_tokens
    from olmo_rl.rewards.config import RewardConfig
    from olmo_rl.run.named_model import NamedModel
    from olmo_rl.run.overrides import override, parse_flags

    changes = dict(parse_flags(args.overrides))
    if unknown := [key for key in changes if not key.startswith("engine.")]:
        raise UsageError(f"There is no option --{unknown[0]}. See olmo-rl eval --help.")
    engine = override(EngineConfig(), {key.removeprefix("engine."): value for key, value in changes.items()})
    engine.validate()
    engine.check_installed()
    if "engine.count" not in changes:
        engine = engine.for_every_gpu()
    source = SourceConfig(args.data, count=args.count, **source_options(args))
    config = EvalConfig({"data": source}, 1, args.samples, args.temperature, args.top_p, args.max_tokens)
    config.validate()
    if "" in args.stop:
        raise UsageError("--stop must not be empty.")

    model = NamedModel(args.model)
    load_hf_config(model.base)
    data = PromptDatasetConfig(
        max_prompt_tokens=args.max_prompt_tokens,
        chat_template=args.chat_template or model.prompting.get("chat_template"),
        system_prompt=model.prompting.get("system_prompt") if args.system_prompt is None else args.system_prompt,
    )
    prompts = config.build(data, load_tokenizer(model.base))["data"]
    if args.count and args.count > (found := sum("+" not in row.id for row in prompts.rows()) + prompts.skipped):
        raise UsageError(f"--count is {args.count}, but {args.data} has only {found} problems.")
    rewards = RewardConfig(verifiers=dict(defined))
    rewards.check(prompts.verifier_rows)
    if args.compare:
        check_same_problems([row.id for row in prompts.rows()], args.data, EvalFolder(args.compare))
    sampling = config.sampling(Sampling(0, stop_tokens=stop_tokens(model.base), stop_strings=tuple(args.stop)))
    plan = {"sampling": sampling, "samples": args.samples, "seed": args.seed, "version": None, "model": model.identity}
    settings = evaluation_settings(prompts, **plan)
    checksum = zlib.crc32(json.dumps(settings).encode())
    out = args.out or Path("evals", f"{Path(args.model).name}-{source_label(args.data)}-{checksum:08x}")
    summary = EvalFolder(out).summary(settings)
    return out, summary or evaluate_model(model.write, prompts, engine, rewards, out=out, **plan)


def _in_words(summary: dict[str, Any]) -> list[str]:
    k = summary["samples"]
    names = {"avg_at_k": f"avg@{k}"} | ({"pass_at_k": f"pass@{k}", "majority": f"majority@{k}"} if k > 1 else {})
    lines = [f"{summary['problems']} problems, with 95% intervals:"]
    for key, name in names.items():
        low, high = summary[f"{key}_interval"]
        lines.append(f"  {name:<12}{summary[key]:6.1%}  ({low:.1%} to {high:.1%})")
        if paired := summary.get("comparison", {}).get(key):
            low, high = (100 * bound for bound in paired["interval"])
            lines[-1] += (
                f"; {100 * paired['difference']:+.1f} points against the other ({low:+.1f} to {high:+.1f}), "
                + ("which may be chance" if low <= 0 <= high else "a clear difference")
            )
    if summary["truncation_rate"]:
        lines.append(f"{summary['truncation_rate']:.1%} of the samples were cut off at --max-tokens.")
    if summary["no_answer_rate"] > summary["truncation_rate"]:
        lines.append(
            f"{summary['no_answer_rate']:.1%} gave no final answer. The math verifier needs a box or an 'Answer:' "
            "line, which --chat-template chatml_boxed asks for; --verifier gsm8k takes the last number."
        )
    if summary["verifier_fault_rate"]:
        lines.append(f"The verifier failed on {summary['verifier_fault_rate']:.1%}, which count as wrong.")
    return lines

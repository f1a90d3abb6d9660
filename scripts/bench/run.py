"""Runs olmo-rl and its peer in turn, each in a new process, and prints a table of ratios. Use an idle machine.

arithmetic  whole loop, episodes a second: the quickstart's task, 8 x 8, against TRL
few-shot    whole loop: GSM8K prompts of about 400 tokens, 4 x 8, exactly 64 new tokens, against TRL
target      time to the quickstart's accuracy, evaluations left out, one repeat a seed, against TRL (slow)
engine      useful tokens a second, against transformers' generate
learner     forward and backward with shared prefixes, against none, and against the matmul peak
ledger      the real ledger on a simulated workload, against strict admission order
batches     a step of 47 million tokens dealt to 8 ranks and written, against a pickle and default Parquet
put_off     tokens sampled for each trained group when prompts are put off, against shuffling, on the tiny model
cores       engine and learner taking turns on all cores, against overlapping on half each
memory      the learner's peak memory by sequence length
rewards     scoring speed, against plain math-verify
sandbox     tests of programs a second, against starting a Python for each
turns       episodes a second with four turns and slow tools, against advancing the batch turn by turn
tools_trl   the whole loop with four turns and a slow tool, against TRL with tools=
saving      how long a save holds up training when it is written in the background, against at once
decoding    8 and 64 rows against this machine's limits, and beside a busy process
crowded     the whole quickstart beside a busy process, against an idle machine
weights     what one update to 8 engines makes the learner send, with the relay and without
serve       a step through the Tinker server against direct calls, and four sampling clients against one
lora_gap    the gap between an engine's and the learner's log-probs under LoRA, with the adapter apart and merged
asynchrony  the real service at the 7B recipe's staleness on a simulated cluster, against synchronous training
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import psutil
import workloads
from table import Result, asynchrony_lines, decoding_lines, line, spread, weights_lines

ENVIRONMENT = {
    # Both sides get these: glibc otherwise returns each large tensor to the kernel, and pays to get it back.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "THP_MEM_ALLOC_ENABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
PAIRS = {
    "arithmetic": ("Whole loop, arithmetic, against TRL", 2.5),
    "few-shot": ("Whole loop, few-shot GSM8K, against TRL", 3.5),
    "target": ("Time to the target accuracy, against TRL", 4.0),
    "engine": ("Engine, against transformers' generate", 2.5),
}
ROWS = [*PAIRS, "learner", "ledger", "batches", "cores", "memory", "rewards", "sandbox", "turns", "saving"]
ROWS += ["decoding", "crowded", "weights", "asynchrony", "put_off", "serve", "tools_trl", "lora_gap"]


def measure(script: str, *arguments: object) -> Result:
    """The JSON that a script prints, and the peak of the resident memory summed over its processes."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    print(script, *arguments, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        process, peak = psutil.Popen(command, stdout=output, stderr=messages, env=os.environ | ENVIRONMENT), 0
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
                time.sleep(0.25)
        finally:
            if process.poll() is None:
                process.terminate()
        output.seek(0), messages.seek(0)
        if process.returncode:
            sys.stderr.write(messages.read()[-4000:])
            raise subprocess.CalledProcessError(process.returncode, command)
        printed = "\n" + output.read()  # TRL may print a line of its own as it is imported.
        result = json.loads(printed[printed.rindex("\n{") :]) | {"peak_gib": peak / 2**30}
    print("   ", json.dumps(result), file=sys.stderr, flush=True)
    return result


def engine_runs(args: argparse.Namespace) -> Iterator[tuple[Result, Result]]:
    """The peer tries each batch size in the first round, and keeps its best."""
    sizes, shared = [64, 32], ["--model", args.model, "--precision", args.precision]
    for _ in range(args.repeats):
        ours = measure("engine.py", "ours", *shared)
        tries = {size: measure("engine.py", "peer", *shared, "--batch-size", size) for size in sizes}
        sizes = [min(tries, key=lambda size: tries[size]["seconds"])]
        yield ours, tries[sizes[0]] | {"batch_size": sizes[0]}


def loop_runs(task: str, args: argparse.Namespace) -> Iterator[tuple[Result, Result]]:
    shared = [task, "--model", args.model, "--precision", args.precision, "--gsm8k", args.gsm8k]
    shared += [
        "--target",
        args.target,
        "--eval-every",
        args.eval_every,
        *(["--steps", args.steps] if args.steps else []),
    ]
    micro_batch = args.micro_batch or measure("loop_trl.py", *shared, "--tune")["best"]
    for seed in args.seeds or range(args.repeats):
        ours = measure("loop_ours.py", *shared, "--seed", seed)
        peer = measure("loop_trl.py", *shared, "--seed", seed, "--micro-batch", micro_batch)
        yield ours, peer | {"micro_batch": micro_batch}


def cores(args: argparse.Namespace) -> tuple[object, list[str]]:
    """Whole runs are compared, since overlap moves work from one step into another."""
    shared = ["arithmetic", "--model", args.model, "--precision", args.precision]
    shared += ["--max-staleness", 1, "--steps", args.steps or 5]
    runs = [
        [
            measure("loop_ours.py", *shared, "--seed", seed, *flag)["seconds_with_warm_up"]
            for flag in ([], ["--divide-cores"])
        ]
        for seed in args.seeds or range(args.repeats)
    ]
    turns, divided = (f"{median(seconds):.0f} s" for seconds in zip(*runs, strict=True))
    ratio = spread([divided / turns for turns, divided in runs])
    return runs, [line("Taking turns, against dividing the cores", ratio, 1.0, turns, divided)]


def side_by_side(row: str, args: argparse.Namespace) -> tuple[object, list[str]]:
    ours, peer = zip(*(engine_runs(args) if row == "engine" else loop_runs(row, args)), strict=True)

    def memory(runs: Sequence[Result]) -> float:
        return max(run["peak_gib"] for run in runs)

    def describe(runs: Sequence[Result]) -> str:
        if row == "engine":
            speed = f"{median(run['tokens_per_second'] for run in runs):.0f} tokens/s"
        elif row == "target":
            reached = sum(run["reached"] for run in runs)
            speed = f"{median(run['seconds'] for run in runs):.0f} s, reached on {reached} of {len(runs)} seeds"
        else:
            episodes = workloads.TASKS[row].prompts * workloads.SAMPLES
            speed = f"{median(episodes * run['steps'] / run['seconds'] for run in runs):.2f} episodes/s"
        return f"{speed}, {memory(runs):.1f} GiB"

    # A peer that misses the target is given the time that it spent trying, which can only flatter it.
    also = all(run.get("reached", True) for run in ours) and (row != "few-shot" or memory(ours) < memory(peer))
    ratio = spread([theirs["seconds"] / mine["seconds"] for mine, theirs in zip(ours, peer, strict=True)])
    work, goal = PAIRS[row]
    return {"ours": ours, "peer": peer}, [line(work, ratio, goal, describe(ours), describe(peer), also=also)]


def run_row(row: str, args: argparse.Namespace) -> tuple[object, list[str]]:
    """All that was measured, and the row's lines of the table."""
    if row in PAIRS:
        return side_by_side(row, args)
    if row == "cores":
        return cores(args)
    if row == "learner":
        result = measure("learner.py", "shared", "--model", args.model, "--repeats", args.repeats)
        found = result["shared"]
        ours, plain = (f"{found[key]['median']:.2f} s" for key in ("seconds", "seconds_without_shared_prefix"))
        peak = f"{found['matmul_peak_gflops']:.0f} GFLOP/s"
        return result, [
            line("Learner, against no shared prefix", found["speedup"], 2.0, ours, plain),
            line("Learner FLOPs, against the matmul peak", found["share_of_peak"], 0.75, "", peak, form="{:.0%}"),
        ]
    if row in ("batches", "sandbox", "turns", "tools_trl", "saving", "put_off", "lora_gap"):
        return measure(f"{row}.py"), []
    if row == "decoding":
        result = measure("decoding.py", "--model", args.model, "--precision", args.precision, "--repeats", args.repeats)
        return result, decoding_lines(result)
    if row == "crowded":
        result = measure("crowded.py", "--model", args.model)
        work, crowded, idle = "The quickstart beside a busy process", result["crowded"], result["idle"]
        seconds = (f"{crowded['seconds']:.0f} s", f"{idle['seconds']:.0f} s")
        return result, [line(work, spread([result["share"]]), 0.45, *seconds, form="{:.0%}")]
    if row == "serve":
        result = measure("serve.py", "--model", args.model, "--precision", args.precision, "--repeats", args.repeats)
        return result, [
            line("A step through the server, against direct calls", spread(result["step"]), 1.15, at_most=True),
            line("Four clients that sample 4 replies each, against one", spread(result["clients"]), 2.0),
            line("Four clients that sample 1 reply each, against one", spread(result["singles"]), 2.0),
        ]
    if row == "weights":
        result = measure("weights.py", "--model", args.model)
        return result, weights_lines(result)
    if row == "asynchrony":
        result = measure("asynchrony.py", "--repeats", args.repeats)
        return result, asynchrony_lines(result)
    if row == "ledger":
        result = measure("ledger.py")
        work, dropped = "Ledger, against strict admission order (a simulation)", result["dropped"]
        return result, [line(work, result["speedup"], 1.25, f"{dropped} groups dropped", also=not dropped)]
    return (measure("learner.py", "memory") if row == "memory" else measure("rewards.py")), []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", help="one repeat for each, in place of 0, 1, 2 and so on")
    parser.add_argument("--micro-batch", type=int, help="TRL's, in place of the fastest that a trial finds")
    parser.add_argument("--json", type=Path, help="write every measurement to this file too")
    workloads.add_arguments(parser)
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. Choose from: {', '.join(ROWS)}")
    if min(args.repeats, args.eval_every, 1 if args.steps is None else args.steps) < 1:
        parser.error("--repeats, --steps and --eval-every must be at least 1")

    results, lines, notes, failed = {}, [], [], False
    for row in args.rows or ROWS:
        try:
            results[row], new = run_row(row, args)
        except subprocess.CalledProcessError as error:
            notes.append(f"{row} FAILED: {error}")
            failed = True
            continue
        lines += new
        notes += [] if new else [f"{row}: {json.dumps(results[row], indent=2)}"]
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))
    header = ["| Work | Median | Spread | Goal | | olmo-rl | Peer |", "|---|---|---|---|---|---|---|"]
    print(*(header + lines if lines else []), *(f"\n{note}" for note in notes), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

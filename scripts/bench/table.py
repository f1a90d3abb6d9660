"""Lines of the table that run.py prints."""

from statistics import median
from typing import Any

Result = dict[str, Any]


def spread(values: list[float]) -> Result:
    return {"median": median(values), "min": min(values), "max": max(values)}


def line(
    work: str,
    ratio: Result,
    goal: float,
    ours: str = "",
    peer: str = "",
    *,
    form: str = "{:.2f}×",
    also: bool = True,
    at_most: bool = False,
) -> str:
    middle, low, high = (form.format(ratio[key]) for key in ("median", "min", "max"))
    reached = ratio["median"] <= goal if at_most else ratio["median"] >= goal
    verdict = "met" if reached and also else "SHORT"
    return f"| {work} | {middle} | {low} to {high} | {form.format(goal)} | {verdict} | {ours} | {peer} |"


def decoding_lines(result: Result) -> list[str]:
    def share(work: str, name: str, goal: float, limit: str = "") -> str:
        return line(work, spread(result[name]), goal, peer=limit, form="{:.0%}")

    bandwidth, peak = f"{median(result['gigabytes_a_second']):.1f} GB/s", f"{median(result['gflops']):.0f} GFLOP/s"
    return [
        share("Decoding 8 rows, against the memory bandwidth", "few_rows", 0.35, bandwidth),
        share("Decoding 64 rows, against the matmul peak", "many_rows", 0.55, peak),
        share("Decoding beside a busy process, against an idle machine", "crowded", 0.45),
    ]


def weights_lines(result: Result) -> list[str]:
    direct = f"{result['direct']['copies']:.2f} copies, {result['direct']['seconds']:.2f} s"
    cases = {
        "whole": ("every value", 1.25),
        "changed": ("a step at 1e-6", 0.15),
        "lora": ("a step of LoRA", 1.05 * result["lora"]["adapter_copies"]),  # The adapter, and the calls.
    }
    lines = []
    for name, (what, goal) in cases.items():
        work = f"Copies of the model sent to {result['engines']} engines: {what}"
        copies, seconds = spread([result[name]["copies"]]), f"{result[name]['seconds']:.2f} s"
        lines.append(line(work, copies, goal, seconds, direct, form="{:.3f}", at_most=True))
    return lines


def asynchrony_lines(result: Result) -> list[str]:
    ours, plain = (f"{result[name]['tokens_per_second']:.0f} tokens/s" for name in ("recipe", "synchronous"))
    work = "Asynchronous training, against synchronous (a simulation)"
    return [line(work, spread(result["recipe"]["speedups"]), 2.0, ours, plain)]

"""Evaluations in words, for standard error."""

from collections.abc import Sequence
from typing import Any

Summary = dict[str, Any]


def describe(summary: Summary) -> list[str]:
    k = summary["samples"]
    labels = {"avg_at_k": f"avg@{k}"}
    if k > 1:
        labels |= {"pass_at_k": f"pass@{k}", "majority": f"majority@{k}"}
    comparison = summary.get("comparison", {})
    lines = [f"{summary['problems']} problems, with 95% intervals:"]
    for key, label in labels.items():
        line = f"  {label:<12}{_score(summary, key)}"
        if key in comparison:
            low, high = comparison[key]["interval"]
            verdict = "which may be chance" if low <= 0 <= high else "a clear difference"
            line += f"; {_points(comparison[key], ' points against the other')}, {verdict}"
        lines.append(line)
    for key, label, digits in (("mean_reward", "reward", 3), ("mean_tokens", "tokens", 1)):
        line = f"  {label:<12}{summary[key]:6.{digits}f}"
        if key in comparison:
            line += f"; {comparison[key]['difference']:+.{digits}f} against the other"
            if bounds := comparison[key]["interval"]:
                line += f" ({bounds[0]:+.{digits}f} to {bounds[1]:+.{digits}f})"
        lines.append(line)
    return lines + caveats(summary)


def caveats(summary: Summary) -> list[str]:
    lines = []
    if differing := summary.get("comparison", {}).get("differing_settings"):
        lines.append(f"Besides their models, the two evaluations differ in: {', '.join(differing)}.")
    if summary["truncation_rate"]:
        lines.append(f"{summary['truncation_rate']:.1%} of the samples were cut off at --max-tokens.")
    if summary["no_answer_rate"] > summary["truncation_rate"]:
        lines.append(
            f"{summary['no_answer_rate']:.1%} gave no final answer. For gsm8k that is a number. For math it is a box "
            "or an 'Answer:' line, which --chat-template chatml_boxed asks for."
        )
    if unscored := summary.get("unscored_samples"):
        lines.append(f"warning: {unscored} samples could not be scored, and are left out of these figures.")
    elif summary["verifier_fault_rate"]:
        lines.append(f"The verifier failed on {summary['verifier_fault_rate']:.1%}, which count as wrong.")
    return lines


def table(summaries: Sequence[Summary]) -> list[str]:
    """A row for each evaluation, set by set. Each summary has its `model` and `data`."""
    rows = [["data", "model", "avg@k, 95% interval", "paired difference", "reward", "tokens"]]
    notes = []
    for summary in summaries:
        comparison = summary.get("comparison")
        rows.append(
            [
                summary["data"],
                summary["model"],
                _score(summary, "avg_at_k"),
                _points(comparison["avg_at_k"]) if comparison else "",
                f"{summary['mean_reward']:.3f}",
                f"{summary['mean_tokens']:.1f}",
            ]
        )
        notes += [f"{summary['model']} on {summary['data']}: {line}" for line in caveats(summary)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        lines.append("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return notes + lines


def _score(summary: Summary, key: str) -> str:
    low, high = summary[f"{key}_interval"]
    return f"{summary[key]:6.1%}  ({low:.1%} to {high:.1%})"


def _points(paired: dict[str, Any], unit: str = "") -> str:
    low, high = paired["interval"]
    return f"{100 * paired['difference']:+.1f}{unit} ({100 * low:+.1f} to {100 * high:+.1f})"

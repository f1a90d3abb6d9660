"""From samples to a summary, and from two evaluations to their difference."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from olmo_rl.data.rows import needs_answer
from olmo_rl.errors import UsageError
from olmo_rl.evals.folder import EvalFolder, SampleLine, differing_settings
from olmo_rl.evals.statistics import interval, majority, mean_interval, paired_interval, pass_at
from olmo_rl.rewards import answers
from olmo_rl.types import Episode, Prompt

SCORES = ("avg_at_k", "pass_at_k", "majority")
MEANS = ("mean_reward", "mean_tokens")
"""Unlike the scores, they have no bounds."""

Problems = Mapping[str, Sequence[SampleLine]]


def describe_sample(prompt: Prompt, index: int, episode: Episode, opened_thinking: bool = False) -> SampleLine:
    sample = {
        "id": prompt.id,
        "sample": index,
        "messages": [dict(message) for message in prompt.messages],
        "ground_truth": prompt.ground_truth,
        "verifier": list(prompt.verifiers),
        "completion": episode.text,
        "answer": _answer(prompt, "<think>" + episode.text if opened_thinking else episode.text),
        "correct": episode.correct,
        "reward": episode.reward,
        "truncated": episode.completion.truncated,
        "fault": episode.fault,
        "scored": episode.has_reward,
        "tokens": list(episode.completion.tokens),
    }
    # With these two, `olmo-rl score` can grade the sample again.
    if opened_thinking:
        sample["opened_thinking"] = True
    if prompt.columns and not all(needs_answer([name]) for name in prompt.verifiers):
        sample["columns"] = dict(prompt.columns)
    if episode.turns:
        sample["turns"] = len(episode.turns)
        sample["transcript"] = [dict(message) for message in episode.transcript]
    return sample


def summarize(problems: Problems) -> dict[str, Any]:
    """Every float in it is a metric. All problems have the same number of samples, k.

    A sample that could not be scored is not wrong: it has no part in the scores, nor has a problem with no other.
    """
    samples = [sample for problem in problems.values() for sample in problem]
    k = len(samples) // len(problems)
    summary: dict[str, Any] = {"problems": len(problems), "samples": k}
    scored = list(_scored(problems).values())
    figures = [_problem_figures(problem) for problem in scored]
    for name in SCORES:
        values = [figure[name] for figure in figures]
        summary[name] = _mean(values)
        summary[f"{name}_interval"] = interval(values)
    sizes = sorted({1 << power for power in range(k.bit_length())} | {k})
    summary["pass_at"] = {str(size): _mean(_problem_pass_at(size, problem) for problem in scored) for size in sizes}
    summary["truncation_rate"] = _mean(sample["truncated"] for sample in samples)
    summary["no_answer_rate"] = _mean(sample["answer"] is None for sample in samples)
    summary["verifier_fault_rate"] = _mean(sample["fault"] is not None for sample in samples)
    summary["unscored_samples"] = len(samples) - sum(map(len, scored))
    summary["mean_reward"] = _mean(figure["mean_reward"] for figure in figures)
    summary["mean_tokens"] = _mean(len(sample["tokens"]) for sample in samples)
    if any("turns" in sample for sample in samples):
        summary["mean_turns"] = _mean(sample.get("turns", 1) for sample in samples)
    return summary


def check_same_problems(ids: Sequence[str], name: object, other: EvalFolder) -> dict[str, list[SampleLine]]:
    """The other evaluation's samples, if it is finished and is on these problems."""
    theirs = other.finished_samples()
    if set(theirs) != set(ids):
        raise UsageError(
            f"A paired comparison needs the same problems, but {name} has {len(ids)}, {other.path} has {len(theirs)}, "
            f"and they share {len(set(ids) & set(theirs))}. Evaluate both on the same data, with the same --count."
        )
    return theirs


def compare(this: Path, other: Path) -> dict[str, Any]:
    """This evaluation's figures less the other's, problem by problem."""
    ours = EvalFolder(this).finished_samples()
    theirs = check_same_problems(list(ours), this, EvalFolder(other))
    has_same_k = all(len(ours[name]) == len(theirs[name]) for name in ours)
    ours, theirs = _scored(ours), _scored(theirs)
    pairs = [(_problem_figures(ours[name]), _problem_figures(theirs[name])) for name in ours if name in theirs]
    changed = differing_settings(EvalFolder(this).stored_settings(), EvalFolder(other).stored_settings())
    comparison: dict[str, Any] = {
        "this": str(this),
        "other": str(other),
        "problems": len(pairs),
        "differing_settings": [key for key in changed if key not in ("model", "version")],
    }
    scores = SCORES if has_same_k else SCORES[:1]  # The others rise with k.
    for name in (*scores, *MEANS):
        differences = [first[name] - second[name] for first, second in pairs]
        comparison[name] = {
            "this": _mean(first[name] for first, _ in pairs),
            "other": _mean(second[name] for _, second in pairs),
            "difference": _mean(differences),
            "interval": paired_interval(differences) if name in SCORES else mean_interval(differences),
        }
    return comparison


def _answer(prompt: Prompt, text: str) -> str | None:
    if any(name.startswith("gsm8k") for name in prompt.verifiers):
        return answers.last_number(text)
    answer = answers.final_answer(text)
    if answer is None and not any(name.startswith("math") for name in prompt.verifiers):
        return answers.conclusion(text)[0].strip() or None
    return answer


def _scored(problems: Problems) -> dict[str, list[SampleLine]]:
    kept = {}
    for name, problem in problems.items():
        samples = [sample for sample in problem if sample.get("scored", True)]  # Format 1 scored every sample.
        if samples:
            kept[name] = samples
    return kept


def _problem_figures(samples: Sequence[SampleLine]) -> dict[str, float]:
    correct = [sample["correct"] for sample in samples]
    votes = [answers.vote(sample["answer"]) for sample in samples]
    return {
        "avg_at_k": fmean(correct),
        "pass_at_k": float(any(correct)),
        "majority": majority(votes, correct),
        "mean_reward": fmean(sample["reward"] for sample in samples),
        "mean_tokens": fmean(len(sample["tokens"]) for sample in samples),
    }


def _problem_pass_at(size: int, samples: Sequence[SampleLine]) -> float:
    return pass_at(min(size, len(samples)), len(samples), sum(sample["correct"] for sample in samples))


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])

"""From samples to a summary, and from two evaluations to their difference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.evals.folder import EvalFolder, Sample
from olmo_rl.evals.statistics import interval, majority, paired_interval, pass_at
from olmo_rl.rewards import answers
from olmo_rl.types import Episode, Prompt

SCORES = ("avg_at_k", "pass_at_k", "majority")


def describe_sample(prompt: Prompt, index: int, episode: Episode) -> Sample:
    """A line of samples.jsonl."""
    if any(name.startswith("gsm8k") for name in prompt.verifiers):
        answer = answers.last_number(episode.text)
    else:
        answer = answers.final_answer(episode.text)
        if answer is None and not any(name.startswith("math") for name in prompt.verifiers):
            answer = answers.conclusion(episode.text)[0].strip() or None
    return {
        "id": prompt.id,
        "sample": index,
        "messages": [dict(message) for message in prompt.messages],
        "ground_truth": prompt.ground_truth,
        "verifier": list(prompt.verifiers),
        "completion": episode.text,
        "answer": answer,
        "correct": episode.correct,
        "reward": episode.reward,
        "truncated": episode.completion.truncated,
        "fault": episode.fault,
        "tokens": list(episode.completion.tokens),
    }


def _problem_scores(samples: Sequence[Sample]) -> dict[str, float]:
    correct = [sample["correct"] for sample in samples]
    votes = [answers.vote(sample["answer"]) for sample in samples]
    return {"avg_at_k": fmean(correct), "pass_at_k": float(any(correct)), "majority": majority(votes, correct)}


def summarize(problems: Mapping[str, Sequence[Sample]]) -> dict[str, Any]:
    """Every float in it is a metric. All problems have the same number of samples, k."""
    samples = [sample for problem in problems.values() for sample in problem]
    k = len(samples) // len(problems)
    summary: dict[str, Any] = {"problems": len(problems), "samples": k}
    scores = [_problem_scores(problem) for problem in problems.values()]
    for name in SCORES:
        values = [score[name] for score in scores]
        summary |= {name: fmean(values), f"{name}_interval": interval(values)}
    solved = [sum(sample["correct"] for sample in problem) for problem in problems.values()]
    sizes = sorted({1 << power for power in range(k.bit_length())} | {k})
    return summary | {
        "pass_at": {str(size): fmean(pass_at(size, k, correct) for correct in solved) for size in sizes},
        "truncation_rate": fmean(sample["truncated"] for sample in samples),
        "no_answer_rate": fmean(sample["answer"] is None for sample in samples),
        "verifier_fault_rate": fmean(sample["fault"] is not None for sample in samples),
        "mean_reward": fmean(sample["reward"] for sample in samples),
        "mean_tokens": fmean(len(sample["tokens"]) for sample in samples),
    }


def check_same_problems(ids: Sequence[str], name: object, other: EvalFolder) -> dict[str, list[Sample]]:
    """The other evaluation's samples, if it is finished and is on these problems."""
    theirs = other.finished_samples()
    if set(theirs) != set(ids):
        raise UsageError(
            f"A paired comparison needs the same problems, but {name} has {len(ids)}, {other.path} has {len(theirs)}, "
            f"and they share {len(set(ids) & set(theirs))}. Evaluate both on the same data, with the same --count."
        )
    return theirs


def compare(this: Path, other: Path) -> dict[str, Any]:
    """This evaluation's scores less the other's, problem by problem."""
    ours = EvalFolder(this).finished_samples()
    theirs = check_same_problems(list(ours), this, EvalFolder(other))
    pairs = [(_problem_scores(ours[name]), _problem_scores(theirs[name])) for name in ours]
    same_k = all(len(ours[name]) == len(theirs[name]) for name in ours)
    comparison: dict[str, Any] = {"this": str(this), "other": str(other), "problems": len(pairs)}
    for name in SCORES if same_k else SCORES[:1]:  # the others rise with k
        differences = [first[name] - second[name] for first, second in pairs]
        comparison[name] = {
            "this": fmean(first[name] for first, _ in pairs),
            "other": fmean(second[name] for _, second in pairs),
            "difference": fmean(differences),
            "interval": paired_interval(differences),
        }
    return comparison

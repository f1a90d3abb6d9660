"""The verifier `reasoning-gym`: a task's own scoring, of the completion's final answer."""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from olmo_rl.errors import require_extra
from olmo_rl.rewards import answers, clock

# These tasks hand the answer to `eval`, or to SymPy's parser, which calls it.
_EVALUATE_PYTHON = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_EVALUATE_FORMULA = (
    "countdown",
    "puzzle24",
    "simple_integration",
    "intermediate_integration",
    "polynomial_multiplication",
)
_MATH_NAME = re.compile(r"[a-zA-Z]|(a|arc)?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|erfi?|Rational")


def score_entry(completion: str, ground_truth: Any) -> float:
    text, is_element = answers.conclusion(completion)
    answer = text.strip() if is_element else answers.final_answer(completion) or text.strip()
    if not answer or _could_run_code(ground_truth["task"], answer):
        return 0.0
    if ground_truth["task"] in ("arc_agi", "rearc"):  # They compare with a grid of tuples, which JSON made lists.
        grid = tuple(map(tuple, ground_truth["metadata"]["output"]))
        ground_truth = ground_truth | {"metadata": ground_truth["metadata"] | {"output": grid}}
    score_answer = _scoring(ground_truth["task"])
    try:
        return float(score_answer(answer, ground_truth))
    except MemoryError:
        raise
    except Exception:
        # Some tasks raise on an answer that they cannot parse. It is a fault only if the reference fares no better.
        score_answer(ground_truth["answer"], ground_truth)
        return 0.0


def _could_run_code(task: str, answer: str) -> bool:
    if task in _EVALUATE_FORMULA:
        has_other_signs = re.search(r"[^a-zA-Z0-9\s+*/^().,!-]", answer) is not None
        return has_other_signs or not all(map(_MATH_NAME.fullmatch, re.findall(r"[a-zA-Z]+", answer)))
    if task not in _EVALUATE_PYTHON:
        return False
    try:
        return any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(answer, mode="eval")))
    except (SyntaxError, ValueError, RecursionError):  # Then `eval` refuses it too.
        return False


def check_entry(ground_truth: Any) -> None:
    _require_library()
    if not isinstance(ground_truth, dict) or not {"task", "answer", "metadata"} <= ground_truth.keys():
        raise ValueError("its ground truth must be a task's entry, with `task`, `question`, `answer` and `metadata`.")


@functools.cache
def _require_library() -> None:
    require_extra("reasoning_gym", "reasoning-gym", "This verifier")


@functools.cache
def _scoring(task: str) -> Callable[..., float]:
    with clock.untimed():
        from reasoning_gym import get_score_answer_fn

        return get_score_answer_fn(task)
